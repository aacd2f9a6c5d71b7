"""Modules and runs for the Lightning tests. Importing it is slow, so tests do that on the ranks."""

import logging

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import distopt.torch as dist
from distopt.torch.lightning import DistoptStrategy

logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
BATCH = 12  # over all ranks


def data(length):
    inputs = torch.randn(length, 4, generator=torch.Generator().manual_seed(length))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin() * 3)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


class Regression(pl.LightningModule):
    """Five batches an epoch. Momentum SGD, unlike Adam, shows a gradient of the wrong size."""

    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]).to(batch[1].dtype), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        dataset = data(5 * BATCH)
        if isinstance(self.trainer.strategy, DistoptStrategy):
            return DataLoader(dataset, BATCH // self.trainer.world_size, shuffle=True)
        # The order that Lightning's distributed sampler deals out to the ranks.
        return DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset, 1, 0))


class Evaluated(Regression):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanAbsoluteError()
        self.unregistered = {"ranks": torchmetrics.SpearmanCorrCoef()}

    def validation_step(self, batch):
        outputs, labels = self(batch[0]), batch[1]
        self.log("loss", self.loss(batch), sync_dist=True)
        self.log("samples", float(len(labels)), sync_dist=True, reduce_fx="sum")
        self.log("highest", labels.max(), sync_dist=True, reduce_fx="max")
        self.log("lowest", labels.min(), sync_dist=True, reduce_fx="min")
        self.error.update(outputs, labels)
        self.log("error", self.error)
        self.unregistered["ranks"].update(outputs[:, 0], labels[:, 0])

    def on_validation_epoch_end(self):
        self.log("ranks", self.unregistered["ranks"].compute(), sync_dist=True)
        self.unregistered["ranks"].reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return self(batch[0])

    def val_dataloader(self):
        return DataLoader(data(13), 3)


def trainer(strategy=None, plugins=(), **options):
    """Without a strategy, it is the single-process reference."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "enable_checkpointing": False, **quiet, **options}
    if strategy is None:
        return pl.Trainer(devices=1, plugins=[LightningEnvironment(), *plugins], **options)
    return pl.Trainer(strategy=strategy, plugins=list(plugins), **options)


def build(module_class, seed=None):
    """Ranks start from different weights, and rank 0 from those of the reference."""
    torch.manual_seed(dist.rank() if seed is None else seed)
    return module_class()


def fit(module_class, strategy=None, ckpt_path=None, **options):
    module = build(module_class, None if strategy else 0)
    trainer(strategy, **options).fit(module, ckpt_path=ckpt_path)
    return module


def fit_both(module_class, **options):
    module = fit(module_class, DistoptStrategy(), **options)
    reference = fit(module_class, **options)
    assert_same(module, reference)
    return module, reference


def assert_same(module, reference, tolerance=2e-6):
    state = module.state_dict()
    torch.testing.assert_close(state, reference.state_dict(), rtol=0, atol=tolerance)
    assert_alike_on_all_ranks(state)


def assert_alike_on_all_ranks(value):
    torch.testing.assert_close(value, dist.broadcast_object(value), rtol=0, atol=0)


def float16(scale):
    """On a CPU, `precision="16-mixed"` means bfloat16, so this is how to get a GradScaler."""
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))]
