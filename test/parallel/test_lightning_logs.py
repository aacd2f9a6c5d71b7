"""`self.log(sync_dist=True)` where ranks log other keys, or in another order."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import distopt.torch as dist

PETS = ["cats", "dogs", "cats", "fish", "cats", "dogs", "dogs"]


def load():
    return importlib.import_module("lightning_models")


def validate(module, loaders, is_alone=False):
    models = load()
    trainer = models.trainer(None if is_alone else models.DistoptStrategy())
    return trainer.validate(module, loaders, verbose=False)


def in_own_order(items):
    return list(items)[:: -1 if dist.rank() % 2 else 1]


@pytest.mark.ranks(2, 3)
def test_keys_that_depend_on_the_data_give_the_values_of_one_process():
    models = load()

    class ByPet(models.Regression):
        def __init__(self):
            super().__init__()
            self.means = torch.nn.ModuleDict(
                {pet: models.torchmetrics.MeanMetric() for pet in PETS}
            )

        def validation_step(self, batch, batch_idx, dataloader_idx):
            pet, value = PETS[batch], batch + 1.0 + dataloader_idx
            for fx in in_own_order(["mean", "sum", "max", "min"]):
                self.log(f"{pet} {fx}", value, sync_dist=True, reduce_fx=fx, batch_size=batch + 1)
            if dataloader_idx == 0:
                self.means[pet].update(value)
                self.log(pet, self.means[pet])

    loaders = [DataLoader(range(length), None) for length in (7, 4)]
    module, expected = ByPet(), validate(ByPet(), loaders, is_alone=True)
    assert [len(values) for values in expected] == [15, 12]
    for _ in range(2):  # nothing is left of the first run
        assert validate(module, loaders) == [pytest.approx(values) for values in expected]
        assert not any(mean.update_called for mean in module.means.values())


@pytest.mark.ranks(2)
def test_a_rank_without_batches_in_one_loader():
    models = load()

    class Share(IterableDataset):
        def __init__(self, *ranks):
            self.ranks = ranks

        def __iter__(self):
            return iter([dist.rank() + 1.0] * (dist.rank() in self.ranks))

    class Sums(models.Regression):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("sum", batch, sync_dist=True, reduce_fx="sum")

    module = Sums()
    validate(module, [DataLoader(share, None) for share in (Share(0), Share(0, 1), Share(0))])
    sums = module.trainer.callback_metrics
    assert sums["sum/dataloader_idx_1"] == 3
    assert dist.rank() == 1 or sums["sum/dataloader_idx_0"] == sums["sum/dataloader_idx_2"] == 1


@pytest.mark.ranks(2)
def test_steps_hooks_and_callbacks_beside_readers_on_one_rank(tmp_path):
    models = load()
    rank, callbacks, seen = dist.rank(), models.pl.callbacks, []

    def log_pair(module, prefix, **options):
        for key, value in in_own_order([("cats", 1.0), ("dogs", 100.0)]):
            module.log(f"{prefix} {key}", value + 2 * rank, sync_dist=True, **options)

    class Logs(callbacks.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            log_pair(module, "batch")
            if rank == 0:
                seen.append(float(trainer.callback_metrics["step dogs_step"]))
            dist.barrier()

        def on_train_epoch_end(self, trainer, module):
            log_pair(module, "callback", prog_bar=True)

    class Module(models.Regression):
        def training_step(self, batch):
            log_pair(self, "step", on_step=True, on_epoch=True, prog_bar=True)
            log_pair(self, "step", on_step=True, on_epoch=True, prog_bar=True)
            return self.loss(batch)

        def on_train_epoch_end(self):
            log_pair(self, "module")  # after rank 0's progress bar has read the others
            seen.append(float(self.trainer.callback_metrics["module dogs"]))
            if rank == 1:
                self.log("rare", 7.0 - self.current_epoch, sync_dist=True)

    best = callbacks.ModelCheckpoint(tmp_path, monitor="rare", save_on_train_epoch_end=True)
    options = {"enable_checkpointing": True, "enable_progress_bar": True}
    module = models.fit(Module, models.DistoptStrategy(), callbacks=[Logs(), best], **options)
    logged = {key: float(value) for key, value in module.trainer.callback_metrics.items()}
    assert logged.pop("rare") == best.best_model_score == 6
    assert len(logged) == 12
    assert logged == {key: 2 if "cats" in key else 101 for key in logged}
    assert seen == [101] * (2 if rank else 12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("step keys", r"(?s)'cats'.*'dogs'.*on_step=False"),
        ("step batches", r"'cats'\) in validation_step, batch 0.*batch 1"),
        ("reductions", r"'cats'.*reduce_fx=sum on rank 0.*reduce_fx=max on rank 1"),
        ("foreign metric", r"'cats'.*rank 1 neither logs nor holds"),
        ("metrics by hand", r"the state of means.cats.*the state of means.dogs"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(fault, words):
    models = load()
    rank, mean = dist.rank(), models.torchmetrics.MeanMetric

    class Faulty(models.Regression):
        def __init__(self):
            super().__init__()
            self.means = torch.nn.ModuleDict({"cats": mean(), "dogs": mean()})

        def validation_step(self, batch, batch_idx):
            if fault == "step keys":
                self.log(PETS[rank], 1.0, sync_dist=True, on_step=True, on_epoch=False)
            elif fault == "step batches" and batch_idx == rank:
                self.log("cats", 1.0, sync_dist=True, on_step=True, on_epoch=False)
            elif fault == "reductions":
                self.log("cats", 1.0, sync_dist=True, reduce_fx=["sum", "max"][rank])
            elif fault == "foreign metric" and rank == 0:
                self.log("cats", mean(), metric_attribute="elsewhere")
            elif fault == "metrics by hand":
                self.means[PETS[rank]].update(1.0)
                self.means[PETS[rank]].compute()

    with pytest.raises(dist.MismatchError, match=words):
        validate(Faulty(), DataLoader(range(4)))
