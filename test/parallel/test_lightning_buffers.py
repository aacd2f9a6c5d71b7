"""Buffers and batch normalisation in `fit` with DistoptStrategy."""

import copy

import pytest
import torch

import distopt.torch as dist
from test_lightning_training import load


def with_layer(module_class, position, kind, features):
    class Normalised(module_class):
        def __init__(self):
            super().__init__()
            self.net.insert(position, kind(features))

    return Normalised


@pytest.mark.ranks(2)
@pytest.mark.parametrize("broadcasts", [True, False])
def test_buffers_follow_rank_zero(broadcasts):
    models = load()

    class Normalised(models.Evaluated):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(8))
            self.register_buffer("noise", torch.rand(2), persistent=False)
            self.agreements = []

        def note(self):
            means = self.all_gather(self.net[1].running_mean)
            self.agreements.append(torch.equal(means[0], means[1]))

        def training_step(self, batch):
            if self.global_step:
                self.note()
            return super().training_step(batch)

        on_validation_epoch_start = on_fit_end = note

    strategy = models.DistoptStrategy(broadcast_buffers=broadcasts)
    module = models.fit(Normalised, strategy, num_sanity_val_steps=0, check_val_every_n_epoch=2)
    assert module.agreements == [broadcasts] * (9 + 1 + 1)
    models.assert_alike_on_all_ranks(module.noise)


@pytest.mark.ranks(2)
def test_sync_batchnorm_normalises_by_the_whole_batch():
    models = load()

    normalised = with_layer(models.Regression, 2, torch.nn.BatchNorm1d, 8)
    module = models.fit(normalised, models.DistoptStrategy(), sync_batchnorm=True)
    models.assert_same(module, models.fit(normalised), tolerance=1e-5)
    assert type(module.net[2]) is torch.nn.BatchNorm1d


@pytest.mark.ranks(2)
def test_torchs_own_sync_batch_norm_needs_the_trainers_flag():
    models = load()

    normalised = with_layer(models.Regression, 0, torch.nn.SyncBatchNorm, 4)
    with pytest.raises(dist.MismatchError, match="sync_batchnorm=True"):
        models.fit(normalised, models.DistoptStrategy())
    module = models.fit(normalised, models.DistoptStrategy(), sync_batchnorm=True)
    models.assert_same(module, models.fit(normalised))
    assert type(module.net[0]) is torch.nn.SyncBatchNorm


@pytest.mark.ranks(2)
def test_diloco_ends_with_the_mean_of_the_running_statistics():
    models, own = load(), []

    class Normalised(with_layer(models.Regression, 0, torch.nn.BatchNorm1d, 4)):
        def on_train_batch_end(self, *_):
            own.append(self.net[0].running_mean.clone())

    module = models.fit(Normalised, models.DistoptStrategy(local_steps=dist.DiLoCo(every=4)))
    torch.testing.assert_close(module.net[0].running_mean, dist.allreduce(own[-1]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("given", ["model.buffers", "queue", "tensor"])
def test_local_buffers_and_caches_stay_each_ranks_own(given):
    models = load()

    class Queuing(models.Evaluated):
        def training_step(self, batch):
            self.queue, self.cache = self.queue + 1, torch.zeros(2 + dist.rank())
            return self.loss(batch)

    module = models.build(Queuing)
    module.register_buffer("queue", torch.full([2], 100.0 * dist.rank()))
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    local = [module.queue if given == "tensor" else given]
    trainer = models.trainer(models.DistoptStrategy(local=local), precision="64-true")
    trainer.fit(module)
    trainer.validate(module, verbose=False)
    assert module.queue.tolist() == [100 * dist.rank() + 10] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("local_steps", [None, dist.DiLoCo(every=4)])
def test_the_scripts_hooks_find_one_model_on_all_ranks(local_steps):
    models, seen = load(), []

    class Looking(models.pl.Callback):
        def on_train_end(self, trainer, module):
            seen.append(copy.deepcopy(module.state_dict()))

        on_validation_start = on_train_end

        def on_train_batch_end(self, trainer, module, *_):
            if not local_steps:
                self.on_train_end(trainer, module)

    normalised = with_layer(models.Evaluated, 0, torch.nn.BatchNorm1d, 4)
    strategy = models.DistoptStrategy(local_steps=local_steps)
    models.fit(normalised, strategy, callbacks=Looking(), max_epochs=3, check_val_every_n_epoch=2)
    assert len(seen) == (3 if local_steps else 18)
    models.assert_alike_on_all_ranks(seen)
