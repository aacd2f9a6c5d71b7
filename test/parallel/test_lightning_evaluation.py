"""Evaluation, logging and decisions with DistoptStrategy, against a single-process Trainer."""

import importlib
import logging
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import distopt.torch as dist


def load():
    return importlib.import_module("lightning_models")


def evaluate(method, module_class, strategy, loaders):
    models = load()
    module = models.build(module_class, None if strategy else 0)
    return getattr(models.trainer(strategy), method)(module, loaders, verbose=False)


@pytest.mark.ranks(3, 2, 1)
@pytest.mark.parametrize(
    ("method", "length", "batch"),
    [("validate", 13, 3), ("validate", 7, 1), ("test", 12, 5), ("test", 11, 4), ("test", 5, 9)],
)
def test_each_sample_counts_once_in_logs_and_torchmetrics(method, length, batch):
    models = load()
    loader = DataLoader(models.data(length), batch)
    [result] = evaluate(method, models.Evaluated, models.DistoptStrategy(), loader)
    [expected] = evaluate(method, models.Evaluated, None, loader)
    assert result == pytest.approx(expected, rel=1e-6)
    assert result["samples"] == length
    models.assert_alike_on_all_ranks(result)


@pytest.mark.ranks(2)
def test_loaders_of_every_kind_lose_their_padding():
    models = load()

    class Counts(models.Regression):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("sum", batch.sum().float(), sync_dist=True, reduce_fx="sum", batch_size=1)

    class Backwards(torch.utils.data.BatchSampler):
        def __iter__(self):
            return (batch[::-1] for batch in list(super().__iter__())[::-1])

    numbers = torch.arange(1, 8)
    own_sampler = torch.utils.data.DistributedSampler(numbers, 2, dist.rank())
    loaders = [
        DataLoader(numbers, batch_size=None),
        DataLoader(numbers, 2, sampler=[6, 0, 3]),
        DataLoader(numbers, 3, sampler=own_sampler),
        DataLoader(numbers, 2, num_workers=1),
        *(DataLoader(numbers, batch_sampler=Backwards(own_sampler, n, False)) for n in (2, 3)),
    ]
    results = evaluate("validate", Counts, models.DistoptStrategy(), loaders)
    assert [total for result in results for total in result.values()] == [28, 12, 28, 28, 28, 28]
    assert sum(map(len, loaders[2])) == 4, "the script's own loader is left as it was"


@pytest.mark.ranks(2)
def test_evaluation_steps_that_communicate():
    models = load()

    class Stepwise(models.Regression):
        def validation_step(self, batch):
            self.log("loss", self.loss(batch), on_step=True, sync_dist=True)
            self.log("samples", float(len(batch[0])), sync_dist=True, reduce_fx="sum")

    def samples(batch, **options):
        loader = DataLoader(models.data(7), batch)
        [result] = evaluate("validate", Stepwise, models.DistoptStrategy(**options), loader)
        return result["samples"]

    assert samples(3) == 7, "a rank of 3 samples makes two batches, as the one of 4 does"
    assert samples(1, pad_evaluation=True) == 8
    with pytest.raises(dist.MismatchError, match="pad_evaluation=True"):
        samples(1)


@pytest.mark.ranks(3)
def test_fewer_samples_than_ranks_are_repeated_with_a_warning():
    models = load()
    with mock.patch.object(logging.getLogger("distopt"), "warning") as warning:
        loader = DataLoader(models.data(2))
        [result] = evaluate("test", models.Evaluated, models.DistoptStrategy(), loader)
    assert result["samples"] == 3
    assert warning.call_count == (dist.rank() == 0)


@pytest.mark.ranks(1, 3)
def test_each_rank_predicts_its_share():
    models = load()
    loader = DataLoader(models.data(11), 2)
    own = models.trainer(models.DistoptStrategy()).predict(models.build(models.Evaluated), loader)
    expected = models.trainer().predict(models.build(models.Evaluated, 0), loader)
    torch.testing.assert_close(torch.cat(own), torch.cat(expected)[dist.rank() :: dist.size()])


@pytest.mark.ranks(2, 3)
def test_logs_of_training_steps_and_epochs():
    models = load()

    class Logs(models.Evaluated):
        def training_step(self, batch):
            loss = self.loss(batch)
            self.log("train", loss, on_step=True, on_epoch=True, sync_dist=True)
            return loss

    module, reference = models.fit_both(Logs, accumulate_grad_batches=2)
    logged = module.trainer.callback_metrics
    assert {"train_step", "train_epoch", "loss", "error"} <= set(logged)
    torch.testing.assert_close(logged, reference.trainer.callback_metrics)


@pytest.mark.ranks(2)
def test_checkpoints_and_early_stopping_decide_as_one_process(tmp_path):
    models = load()
    callbacks = models.pl.callbacks

    def fit(strategy, folder):
        best = callbacks.ModelCheckpoint(folder, "{epoch}-{loss:.3f}", "loss", save_top_k=2)
        stop = callbacks.EarlyStopping("loss", min_delta=0.1, patience=2)
        options = {"callbacks": [best, stop], "enable_checkpointing": True, "max_epochs": 30}
        module = models.fit(models.Evaluated, strategy, **options)
        epochs = module.trainer.current_epoch
        module.trainer.validate(module, ckpt_path="best", verbose=False)
        return module, epochs, sorted(path.name for path in folder.iterdir())

    module, *decisions = fit(models.DistoptStrategy(), tmp_path / "ranks")
    with mock.patch.object(models.pl.utilities.rank_zero_only, "rank", 0):
        reference, *expected = fit(None, tmp_path / f"alone {dist.rank()}")
    assert decisions == expected
    assert 2 < decisions[0] < 30
    assert len(decisions[1]) == 2
    models.assert_same(module, reference)


@pytest.mark.ranks(2)
def test_a_monitored_value_covers_all_ranks_without_sync_dist(tmp_path):
    models = load()

    class Disagrees(models.Regression):
        def validation_step(self, batch):
            # It improves on rank 0, and worsens faster on rank 1.
            self.log("own", self.current_epoch * [-1.0, 3.0][self.global_rank], batch_size=1)
            self.log("unwatched", float(self.global_rank), batch_size=1)

        def val_dataloader(self):
            return DataLoader(range(2))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.08)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "own"}

    callbacks = [
        models.pl.callbacks.EarlyStopping("own", patience=3),
        models.pl.callbacks.ModelCheckpoint(tmp_path, monitor="own"),
    ]
    with mock.patch(
        "lightning.pytorch.trainer.connectors.logger_connector.result.warning_cache"
    ) as cache:
        module = models.fit(
            Disagrees,
            models.DistoptStrategy(),
            callbacks=callbacks,
            enable_checkpointing=True,
            max_epochs=9,
        )
    assert "'unwatched', ..., sync_dist=True" in cache.warn.call_args.args[0]
    assert module.trainer.callback_metrics == {"own": 3, "unwatched": dist.rank()}
    assert module.trainer.current_epoch == 4
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 0.01
    assert callbacks[1].best_model_path == str(tmp_path / "epoch=0-step=5.ckpt")
    models.assert_alike_on_all_ranks(module.state_dict())


@pytest.mark.ranks(2)
def test_metrics_are_local_again_after_a_run():
    models = load()
    module = models.fit(models.Evaluated, models.DistoptStrategy(), max_epochs=1)
    if dist.rank() == 0:
        module.error.update(torch.ones(2), torch.zeros(2))
        assert module.error.compute() == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["fit", "validate", "test"])
def test_a_metric_that_is_computed_after_the_run_covers_all_ranks(method):
    models = load()
    kinds = models.torchmetrics

    class Keeps(models.Regression):
        def __init__(self):
            super().__init__()
            self.error = kinds.MeanAbsoluteError()
            squares = {"mse": kinds.MeanSquaredError(), "root": kinds.MeanSquaredError(False)}
            self.both = kinds.MetricCollection(squares)
            self.too_few = kinds.R2Score()

        def validation_step(self, batch, batch_idx):
            self.error.update(self(batch[0]), batch[1])
            self.both.update(self(batch[0]), batch[1])
            if batch_idx == self.global_rank == 0:
                self.too_few.update(torch.ones(1), torch.ones(1))

        test_step = validation_step

        def val_dataloader(self):
            return DataLoader(models.data(13), 3)

        test_dataloader = val_dataloader

    def results(strategy):
        module = models.build(Keeps, None if strategy else 0)
        getattr(models.trainer(strategy, max_epochs=1, num_sanity_val_steps=0), method)(module)
        if dist.rank() == 0:
            with pytest.raises(ValueError, match="two samples"):
                module.too_few.compute()
            return module.error.compute(), module.both.compute()

    torch.testing.assert_close(results(models.DistoptStrategy()), results(None))


@pytest.mark.ranks(3)
def test_the_strategys_collectives_and_places():
    models = load()
    trainer = models.trainer(models.DistoptStrategy())
    strategy, rank = trainer.strategy, dist.rank()
    assert (trainer.global_rank, trainer.local_rank, trainer.node_rank) == (rank, rank, 0)
    assert (trainer.world_size, trainer.num_devices, trainer.num_nodes) == (3, 3, 1)
    assert strategy.broadcast({"from": rank}, src=2) == {"from": 2}
    assert strategy.reduce(torch.tensor(rank**2)).item() == pytest.approx(5 / 3)
    assert strategy.reduce(torch.tensor(rank), reduce_op=torch.distributed.ReduceOp.MAX) == 2
    assert strategy.reduce_boolean_decision(rank == 1, all=False)
    assert not strategy.reduce_boolean_decision(rank > 0)
    assert strategy.all_gather(torch.tensor(rank == 1)).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="reduce_op"):
        strategy.reduce(torch.ones(1), reduce_op="median")

    own = torch.full((2,), float(rank), requires_grad=True)
    assert not strategy.all_gather(own).requires_grad
    gathered = strategy.all_gather(own, sync_grads=True)
    assert gathered.tolist() == [[0, 0], [1, 1], [2, 2]]
    (gathered.sum() * (rank + 1)).backward()
    assert own.grad.tolist() == [6, 6], "the sum over the ranks, as under DDP"


@pytest.mark.ranks(2, 3)
def test_a_metric_with_an_entry_for_each_batch_covers_unequal_shares():
    models = load()

    class Labels(models.torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("labels", [], dist_reduce_fx=None)
            self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

        def update(self, labels):
            self.labels.extend(labels)
            self.count += len(labels)

        def compute(self):
            return torch.stack(self.labels), self.count

    class Listing(models.Regression):
        def validation_step(self, batch):
            self.labels.update(batch[1])

    module, dataset = models.build(Listing), models.data(13)
    module.labels = Labels()
    models.trainer(models.DistoptStrategy()).validate(module, DataLoader(dataset, 2), verbose=False)
    labels, count = module.labels.compute()
    assert torch.equal(labels, dataset.tensors[1]) and count == 13


@pytest.mark.ranks(2)
def test_one_rank_may_run_backward_in_a_hook_of_validation():
    models = load()

    class Explaining(models.Evaluated):
        @torch.enable_grad()
        def on_validation_batch_end(self, *_):
            if self.global_rank == 0:
                self(torch.ones(1, 4)).sum().backward()
                self.zero_grad()

    models.fit_both(Explaining)


@pytest.mark.ranks(2)
def test_the_first_ranks_clock_says_when_to_validate():
    models, steps = load(), []

    class Timed(models.Evaluated):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 1 + self.global_rank:
                self.trainer._last_val_time -= 7200

        def on_validation_start(self):
            steps.append(self.global_step)

    options = {"val_check_interval": {"hours": 1}, "num_sanity_val_steps": 0, "max_epochs": 1}
    models.fit(Timed, models.DistoptStrategy(), **options)
    assert steps == [2]


@pytest.mark.ranks(2)
def test_a_plateau_scheduler_of_another_signature_gets_the_ranks_mean():
    models, calls = load(), []

    class Plateau(torch.optim.lr_scheduler.LRScheduler):
        def step(self, epoch=None, metric=None):
            calls.append((epoch, metric))

    class Scheduled(models.Regression):
        def training_step(self, batch):
            self.log("rank", float(self.global_rank))
            return self.loss(batch)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            config = {"scheduler": Plateau(optimizer), "reduce_on_plateau": True, "monitor": "rank"}
            return [optimizer], [config]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(self.current_epoch, metric=metric)

    models.fit(Scheduled, models.DistoptStrategy())
    assert calls[1:] == [(0, 0.5), (1, 0.5)] and type(calls[1][0]) is int
