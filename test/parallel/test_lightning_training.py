"""`fit` with DistoptStrategy, against a single-process Trainer."""

import importlib
import math
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import distopt.torch as dist
from distopt.torch.gradients.exchange import Exchange


def load():
    return importlib.import_module("lightning_models")


def counting_exchanges():
    finish = Exchange.finish
    return mock.patch.object(Exchange, "finish", autospec=True, side_effect=finish)


@pytest.mark.ranks(3, 2, 1)
@pytest.mark.parametrize("passes", [1, 2, 3])
def test_each_window_has_one_exchange_even_a_short_last_one(passes):
    with counting_exchanges() as exchanges:
        module, _ = load().fit_both(load().Regression, accumulate_grad_batches=passes)
    assert exchanges.call_count == module.trainer.global_step == 2 * math.ceil(5 / passes)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_sees_the_whole_windows_gradient(algorithm):
    models = load()
    clip = {"gradient_clip_val": 0.2, "gradient_clip_algorithm": algorithm}
    _, reference = models.fit_both(models.Regression, accumulate_grad_batches=2, **clip)
    unclipped = models.fit(models.Regression, accumulate_grad_batches=2)
    assert (reference.net[2].weight - unclipped.net[2].weight).abs().max() > 0.01


@pytest.mark.ranks(2)
@pytest.mark.parametrize("algorithm", ["norm", "value", None])
def test_a_grad_scaler_unscales_before_clipping_and_all_ranks_skip_together(algorithm):
    models = load()

    class Overflows(models.Regression):
        def loss(self, batch):
            assert torch.get_autocast_dtype("cpu") is torch.float16
            with torch.autocast("cpu", enabled=False):  # so that rounding hides nothing
                loss = super().loss(batch)
            is_due = self.trainer.fit_loop.total_batch_idx == 2 and self.trainer.is_global_zero
            return loss * math.inf if is_due else loss

        def configure_optimizers(self):
            # A fused optimizer unscales by itself, so Lightning refuses to clip for it.
            return torch.optim.SGD(self.parameters(), lr=0.05, fused=algorithm is None)

    options = {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": algorithm and 0.2,
        "gradient_clip_algorithm": algorithm,
    }
    module = models.fit(Overflows, models.DistoptStrategy(), plugins=models.float16(64), **options)
    models.assert_same(module, models.fit(Overflows, plugins=models.float16(64), **options))
    assert module.trainer.precision_plugin.scaler.get_scale() == 32


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision(dtype):
    models = load()

    class Mixed(models.Regression):
        def forward(self, inputs):
            outputs = self.net(inputs)
            assert outputs.dtype is dtype
            return outputs

    def fit(strategy=None):
        is_half = dtype is torch.float16
        precision = {"plugins": models.float16(64)} if is_half else {"precision": "bf16-mixed"}
        return models.fit(Mixed, strategy, accumulate_grad_batches=2, **precision)

    models.assert_same(fit(models.DistoptStrategy()), fit(), torch.finfo(dtype).eps)


@pytest.mark.ranks(2)
def test_a_line_search_in_double_precision():
    models = load()

    class Searches(models.Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    models.fit_both(Searches, precision="64-true", max_epochs=1)


@pytest.mark.ranks(2, 3)
def test_several_optimizers_in_manual_optimization():
    models = load()

    class Adversaries(models.Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.critic = torch.nn.Linear(1, 1)

        def configure_optimizers(self):
            parts = (self.net, self.critic)
            return [torch.optim.SGD(part.parameters(), lr=0.05, momentum=0.5) for part in parts]

        def training_step(self, batch, batch_idx):
            inputs, labels = batch
            maker, critic = self.optimizers()
            self.manual_backward((self.critic(self(inputs).detach()) - labels).square().mean())
            self.clip_gradients(critic, 0.3, "norm")
            critic.step()
            critic.zero_grad()
            is_last = batch_idx % 2 == 0
            with maker.toggle_model(sync_grad=is_last):
                self.manual_backward(self.critic(self(inputs)).square().mean())
            if is_last:
                self.clip_gradients(maker, 0.1, "value")
                maker.step()
                maker.zero_grad()

    with counting_exchanges() as exchanges:
        models.fit_both(Adversaries)
    assert exchanges.call_count == 2 * (5 + 3)


@pytest.mark.ranks(2)
def test_a_layer_that_only_some_ranks_use():
    models = load()

    class Routed(models.Regression):
        def __init__(self):
            super().__init__()
            self.rare = torch.nn.Linear(4, 1)
            self.frozen = torch.nn.Linear(1, 1).requires_grad_(False)

        def configure_optimizers(self):
            return torch.optim.SGD([*self.net.parameters(), *self.rare.parameters()], lr=0.05)

        def forward(self, inputs):
            outputs, is_rare = self.frozen(self.net(inputs)), inputs[:, :1] > 1.2
            return outputs + is_rare * self.rare(inputs) if is_rare.any() else outputs

    models.fit_both(Routed, gradient_clip_val=0.5)


@pytest.mark.ranks(2)
def test_validation_inside_a_window_with_backward_passes_of_its_own():
    models = load()

    class Probes(models.Regression):
        def validation_step(self, batch):
            with torch.enable_grad():
                (0 * self.loss(batch)).backward()

        def val_dataloader(self):
            return DataLoader(models.data(3))

    with counting_exchanges() as exchanges:
        models.fit_both(Probes, accumulate_grad_batches=3, val_check_interval=2)
    assert exchanges.call_count == 2 * 2


@pytest.mark.ranks(2)
def test_a_compiled_module():
    models = load()
    module = models.build(models.Regression)
    trainer = models.trainer(models.DistoptStrategy(), accumulate_grad_batches=2)
    trainer.fit(torch.compile(module, backend="eager"))
    models.assert_same(module, models.fit(models.Regression, accumulate_grad_batches=2))


@pytest.mark.ranks(2)
def test_layers_thawed_by_a_callback():
    models = load()

    class Thaws(models.pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.1)

    class Head(models.Regression):
        def configure_callbacks(self):
            return Thaws()

        def configure_optimizers(self):
            return torch.optim.SGD(self.net[2].parameters(), lr=0.05)

    models.fit_both(Head, accumulate_grad_batches=2)


@pytest.mark.ranks(2, 3)
def test_resuming_continues_as_one_process_that_never_stopped(tmp_path):
    models = load()
    path = tmp_path / "first epoch.ckpt"
    first = models.fit(models.Regression, accumulate_grad_batches=2, max_epochs=3)
    saved = models.fit(
        models.Regression, models.DistoptStrategy(), accumulate_grad_batches=2, max_epochs=1
    )
    calls = []
    saved.trainer.optimizers[0].register_state_dict_pre_hook(calls.append)
    saved.trainer.save_checkpoint(path)
    assert len(calls) == 1, "a sharded optimizer needs every rank for its state"

    for strategy in (models.DistoptStrategy(), None):
        resumed = models.fit(
            models.Regression, strategy, path, accumulate_grad_batches=2, max_epochs=3
        )
        models.assert_same(resumed, first)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("clip", [None, 0.2])
def test_a_sharded_optimizer_trains_saves_and_resumes(tmp_path, clip):
    models = load()
    path, options = (
        tmp_path / "sharded.ckpt",
        {"accumulate_grad_batches": 2, "gradient_clip_val": clip},
    )
    expected = models.fit(models.Regression, **options)
    saved = models.fit(
        models.Regression, models.DistoptStrategy(shard=True), max_epochs=1, **options
    )
    state = saved.trainer.optimizers[0].state
    shares = dist.allgather_object(sum(each["momentum_buffer"].numel() for each in state.values()))
    assert max(shares) < sum(shares) == sum(param.numel() for param in saved.parameters())
    saved.trainer.save_checkpoint(path)
    for strategy in (models.DistoptStrategy(shard=True), None):
        models.assert_same(models.fit(models.Regression, strategy, path, **options), expected)


@pytest.mark.ranks(2)
def test_fitting_twice_and_a_backward_pass_on_one_rank_in_between():
    models = load()

    def fit_twice(make_strategy):
        module = models.fit(models.Regression, make_strategy(), max_epochs=1)
        earlier = module.trainer
        if dist.rank() == 0:
            module(torch.ones(4)).backward()
        models.trainer(make_strategy(), accumulate_grad_batches=2).fit(module)
        earlier.fit_loop.max_epochs = 2
        earlier.fit(module)
        return module

    models.assert_same(fit_twice(models.DistoptStrategy), fit_twice(lambda: None))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("returns", ["wrapped", "nothing"])
def test_optimizers_that_need_no_wrapping(returns):
    models = load()

    class Own(models.Regression):
        def configure_optimizers(self):
            if returns == "nothing":
                return None
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            is_alone = self.trainer.world_size == 1
            return optimizer if is_alone else dist.DistributedOptimizer(optimizer)

    models.fit_both(Own, accumulate_grad_batches=2, gradient_clip_val=0.5)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("clips_in", ["trainer", "optimizer"])
def test_a_planned_global_batch_with_weights(clips_in):
    models = load()
    plan = dist.plan_batches(13, 3)

    class Planned(models.Regression):
        def training_step(self, batch):
            return {"loss": self.loss(batch), "samples": len(batch[0])}

        def train_dataloader(self):
            own = plan if self.trainer.accumulate_grad_batches > 1 else dist.plan_batches(13, 13, 1)
            # The last batch has 6 samples, and so makes a short window.
            sampler = dist.BatchSampler(45, own, rank=self.global_rank)
            return DataLoader(models.data(45), batch_sampler=sampler)

    in_optimizer = clips_in == "optimizer"
    module = models.fit(
        Planned,
        models.DistoptStrategy(
            weight_key="samples", clip=dist.ClipNorm(1.0) if in_optimizer else None
        ),
        accumulate_grad_batches=plan.passes,
        use_distributed_sampler=False,
        gradient_clip_val=None if in_optimizer else 1.0,
    )
    models.assert_same(module, models.fit(Planned, gradient_clip_val=1.0))
    assert module.trainer.train_dataloader.batch_sampler.epoch == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_manual", [False, True])
def test_the_optimizers_loss_scale_takes_the_place_of_the_grad_scaler(is_manual):
    models = load()

    class Overflows(models.Regression):
        def training_step(self, batch, batch_idx):
            with torch.autocast("cpu", enabled=False):
                loss = self.loss(batch)
            return loss * math.inf if batch_idx == 2 and self.trainer.is_global_zero else loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    class Manual(Overflows):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            with torch.autocast("cpu", enabled=False):
                optimizer.backward(super().training_step(batch, batch_idx))
            optimizer.step()
            assert optimizer.stepped == (batch_idx != 2)
            optimizer.zero_grad()

    strategy = models.DistoptStrategy(loss_scale=dist.LossScale(64), clip=dist.ClipNorm(0.5))
    module = models.fit(Manual if is_manual else Overflows, strategy, plugins=models.float16(8))
    reference = models.fit(Overflows, plugins=models.float16(64), gradient_clip_val=0.5)
    models.assert_same(module, reference)
    assert module.trainer.optimizers[0].loss_scale == 16


@pytest.mark.ranks(2)
def test_what_cannot_work_is_refused():
    models = load()
    strategy = models.DistoptStrategy
    with pytest.raises(TypeError, match="accumulate_grad_batches"):
        strategy(backward_passes_per_step=2)
    with pytest.raises(TypeError, match=r"no option 'find_unused_parameters'.*compression"):
        strategy(find_unused_parameters=True)
    with pytest.raises(ValueError, match=r"devices=3.* is 2"):
        models.trainer(strategy(), devices=3)
    with pytest.raises(ValueError, match="num_nodes=2"):
        models.trainer(strategy(), num_nodes=2)
    with pytest.raises(TypeError, match="does not take process_set"):
        strategy(process_set=dist.global_process_set)
    with pytest.raises(ValueError, match="training_step must return"):
        models.fit(models.Regression, strategy(weight_key="tokens"))


@pytest.mark.ranks(2)
def test_ranks_with_different_numbers_of_batches_are_told():
    models = load()
    with pytest.raises(dist.DistoptError, match="2 training batches on rank 0, but 3 on rank 1"):
        models.fit(models.Evaluated, models.DistoptStrategy(), limit_train_batches=2 + dist.rank())


@pytest.mark.full
def test_an_exception_on_one_rank_ends_the_job(jobs, tmp_path):
    outcome = jobs.run(
        """
        import lightning.pytorch as pl
        from lightning_models import Evaluated

        class Fails(Evaluated):
            def training_step(self, batch):
                self.log("loss", self.loss(batch), on_epoch=True, sync_dist=True)
                if self.global_step == 7 and self.global_rank == 1:
                    raise KeyError("a bad sample")
                return super().training_step(batch)

        # With all that is on by default: logger, checkpoints and progress bar.
        saving = pl.callbacks.ModelCheckpoint(save_on_exception=True, save_top_k=-1)
        pl.Trainer(strategy="distopt", max_epochs=3, callbacks=saving).fit(Fails())
        """,
        timeout=150,
    )
    assert outcome.status != 0
    assert "KeyError: 'a bad sample'" in outcome.output
    assert "Giving up" not in outcome.output  # the other rank has ended within its grace
    assert "MismatchError" not in outcome.output
    saved = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.ckpt"))
    names = ["epoch=0-step=5.ckpt", "epoch=1-step=7.ckpt"]
    assert saved == [f"lightning_logs/version_0/checkpoints/{name}" for name in names]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("method", ["int8", "streaming"])
def test_a_lossy_method_is_merged_before_it_is_saved_and_resumes(tmp_path, method):
    models, settings = load(), importlib.import_module("test_lossy").METHODS[method]

    def fit(path=None, **options):
        strategy = models.DistoptStrategy(**settings)
        return models.fit(models.Evaluated, strategy, path, **options)

    saving = models.pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fit(enable_checkpointing=True, callbacks=[saving])
    models.assert_same(fit(tmp_path / "epoch=0.ckpt"), unbroken, 0)


@pytest.mark.ranks(2)
def test_int8_follows_the_scale_of_lightnings_grad_scaler():
    models = load()
    modules = [
        models.fit(
            models.Regression,
            models.DistoptStrategy(compression=dist.Compression.int8),
            plugins=models.float16(scale),
        )
        for scale in (16, 256)
    ]
    models.assert_same(*modules, 0.01)


@pytest.mark.ranks(2)
def test_an_optimizer_that_is_wrapped_already_must_have_the_strategys_options():
    models = load()

    class Wrapping(models.Regression):
        def configure_optimizers(self):
            plain = torch.optim.SGD(self.parameters(), lr=0.05)
            return dist.DistributedOptimizer(plain, self, clip=dist.ClipNorm(1))

    module = models.fit(Wrapping, models.DistoptStrategy(clip=dist.ClipNorm(1)))
    assert module.trainer.global_step == 10
    with pytest.raises(ValueError, match="loss_scale='dynamic', but the optimizer is wrapped"):
        models.fit(Wrapping, models.DistoptStrategy(loss_scale="dynamic"))
