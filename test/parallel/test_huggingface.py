"""Trainer and Accelerator, against plain PyTorch in one process on the whole batch.

Three ranks with batches of 2 and windows of 2 make a whole batch of 12. Of 27 samples, that leaves
an epoch's last window one pass, with a full batch, a short one and none.
"""

import functools
import math
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import distopt.torch as dist

SAMPLES, WHOLE = 27, 12


def on_ranks(*sizes):
    """Imports on the ranks only, and leaves nothing of accelerate's to the pool's next world."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            global hf, models, transformers
            import transformers
            from accelerate.state import AcceleratorState, GradientState

            import distopt.torch.huggingface as hf
            import huggingface_models as models

            try:
                test(**arguments)
            finally:
                AcceleratorState._reset_state(reset_partial_state=True)
                GradientState._reset_state()
                if torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()

        return pytest.mark.ranks(*sizes, transports=["auto"])(run)

    return decorate


hf = models = transformers = None


def trainer_for(model, data, folder, wrap=None, kind=None, given=None, **changes):
    sizes = {
        "per_device_train_batch_size": WHOLE // 2 // dist.size(),
        "gradient_accumulation_steps": 2,
    }
    arguments = models.arguments(folder, **sizes | changes)
    optimizer = (
        None if wrap is None else dist.DistributedOptimizer(models.adamw(model), model, **wrap)
    )
    return (kind or hf.Trainer)(
        model, arguments, models.collate, data, optimizers=(optimizer, None), **given or {}
    )


def assert_trains_as_one_process(trainer, expected, batches, tolerance=1e-5, **options):
    torch.manual_seed(models.SEED + dist.rank())  # from which Trainer takes the order
    trainer.train()
    history = models.train_plainly(expected, batches, **options)
    np.testing.assert_allclose(models.history_of(trainer), history, rtol=10 * tolerance)
    models.assert_alike(trainer.model, expected, tolerance)
    return history


def use_a_grad_scaler(accelerator):
    """As accelerate does for fp16 on a GPU."""
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256)


@on_ranks(1, 3)
def test_a_language_model_with_the_trainers_own_optimizer(tmp_path):
    data, model = models.sentences(SAMPLES), models.language_model(seed=dist.rank())
    trainer = trainer_for(model, data, tmp_path, include_num_input_tokens_seen="non_padding")
    history = assert_trains_as_one_process(
        trainer, models.language_model(), models.batches_of(data, WHOLE)
    )
    assert max(norm for _, norm in history) > 1  # so it has clipped
    assert trainer.state.num_input_tokens_seen == 2 * sum(len(row["input_ids"]) for row in data)
    assert trainer.model_wrapped is model
    assert trainer.optimizer.optimizer._distopt.exchange.count == len(history) == 6


@on_ranks(3)
@pytest.mark.parametrize(
    ("build", "wrap", "changes"),
    [
        ("classifier", {}, {"use_cpu": True}),
        (
            "classifier",
            {},
            {"per_device_train_batch_size": 6, "accelerator_config": {"split_batches": True}},
        ),
        ("language_model", {"backward_passes_per_step": 2}, {"dataloader_num_workers": 1}),
        ("language_model", {"shard": True}, {}),
        ("language_model", {"shard": True, "loss_scale": 1024}, {"max_grad_norm": 0}),
        ("with_lora", {"shard": True}, {"max_grad_norm": 0.01, "activation_checkpointing": True}),
    ],
    ids=["classes", "split", "workers", "sharded", "scaled", "lora"],
)
def test_a_wrapped_optimizer(tmp_path, build, wrap, changes):
    data, build = models.sentences(SAMPLES, build == "classifier"), getattr(models, build)
    trainer = trainer_for(build(seed=dist.rank()), data, tmp_path, wrap, **changes)
    max_norm = trainer.args.max_grad_norm or math.inf
    assert_trains_as_one_process(
        trainer, build(), models.batches_of(data, WHOLE), max_norm=max_norm
    )
    # A sharded step makes the gradient whole only at first, and where a rank has had no batch.
    assert trainer.optimizer.optimizer._distopt.exchange.count == (3 if "shard" in wrap else 6)


@on_ranks(3)
@pytest.mark.parametrize("looks", [False, True])
def test_the_optimizers_clip_follows_max_grad_norm(tmp_path, looks):
    norms = []

    class Looking(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))

    data, wrap = models.sentences(SAMPLES), {"shard": True, "clip": dist.ClipValue(0.01)}
    given = {"callbacks": [Looking()] * looks}
    trainer = trainer_for(
        models.language_model(), data, tmp_path, wrap, None, given, max_grad_norm=0.3
    )
    assert_trains_as_one_process(
        trainer,
        models.language_model(),
        models.batches_of(data, WHOLE),
        max_norm=0.3,
        then=lambda params: torch.nn.utils.clip_grad_value_(params, 0.01),
    )
    np.testing.assert_allclose(norms, [0.3] * 6 * looks, rtol=1e-4)


@on_ranks(3)
def test_bfloat16(tmp_path):
    data, model, dtypes = models.sentences(SAMPLES), models.language_model(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    trainer = trainer_for(model, data, tmp_path, {}, bf16=True, use_cpu=True)
    batches = models.batches_of(data, WHOLE)
    assert_trains_as_one_process(
        trainer, models.language_model(), batches, 2e-3, autocast=torch.bfloat16
    )
    assert dtypes == {torch.bfloat16}


@on_ranks(3)
@pytest.mark.parametrize("scaling", ["GradScaler", "sharded GradScaler", "loss_scale"])
def test_an_overflow_in_float16_skips_the_update_and_the_schedule(tmp_path, scaling):
    data, wrap = models.sentences(SAMPLES), {"shard": "sharded" in scaling}
    if scaling == "loss_scale":
        wrap["loss_scale"] = dist.LossScale(256)
    trainer = trainer_for(models.language_model(), data, tmp_path, wrap, use_cpu=True)
    use_a_grad_scaler(trainer.accelerator)
    factors = iter([math.inf] if dist.rank() == 1 else [])
    trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * next(factors, 1))
    trainer.train()
    expected, (_, *batches) = models.language_model(), models.batches_of(data, WHOLE)
    history = models.train_plainly(expected, batches, decays=5 / 6, autocast=torch.float16)
    (_, first_norm), *logged = models.history_of(trainer)
    assert not math.isfinite(first_norm)
    np.testing.assert_allclose(logged, history, rtol=3e-3)
    models.assert_alike(trainer.model, expected, 3e-4)


@on_ranks(3)
@pytest.mark.parametrize("dispatches", [None, False])
def test_a_stream(tmp_path, dispatches):
    data, config = models.sentences(SAMPLES), {"dispatch_batches": dispatches}
    stream = models.Stream(data if dispatches is False or dist.rank() == 0 else [])
    trainer = trainer_for(
        models.language_model(), stream, tmp_path, max_steps=6, accelerator_config=config
    )
    batches = models.batches_of(data, WHOLE, shuffles=False)
    assert_trains_as_one_process(trainer, models.language_model(), batches)
    assert len(trainer.predict(stream).predictions) == SAMPLES


@on_ranks(3)
def test_batches_without_a_token_to_predict(tmp_path):
    data = models.sentences(SAMPLES)
    data[2:8] = [{"input_ids": [5], "labels": [5]}] * 6
    trainer = trainer_for(
        models.language_model(), data, tmp_path, train_sampling_strategy="sequential"
    )
    batches = models.batches_of(data, WHOLE, shuffles=False)
    assert_trains_as_one_process(trainer, models.language_model(), batches)


@on_ranks(3)
@pytest.mark.parametrize("is_scaled", [None, True])
def test_a_loss_of_the_subclass(tmp_path, is_scaled):
    class Own(hf.Trainer, transformers.Seq2SeqTrainer):
        loss_is_scaled_for_ga = is_scaled

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            if is_scaled:
                return model(**inputs, num_items_in_batch=num_items_in_batch).loss * dist.size()
            return model(**inputs).loss

    data, sizes = models.sentences(SAMPLES), {"gradient_accumulation_steps": 2}
    arguments = models.arguments(tmp_path, per_device_train_batch_size=2, **sizes)
    arguments.generation_config = None
    model = models.language_model() if is_scaled else models.gpt2()
    trainer = Own(model, arguments, models.collate, data)
    assert_trains_as_one_process(trainer, models.language_model(), models.batches_of(data, WHOLE))


@on_ranks(3)
def test_a_training_step_of_the_subclass(tmp_path):
    class Own(hf.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    data, expected = models.sentences(SAMPLES), models.language_model()
    settings = {"data_seed": models.SEED, "accelerator_config": {"even_batches": False}}
    trainer = trainer_for(models.language_model(), data, tmp_path, kind=Own, **settings)
    trainer.train()
    models.train_plainly(expected, models.batches_of(data, WHOLE))
    models.assert_alike(trainer.model, expected)


@on_ranks(3)
@pytest.mark.parametrize("count", [1, 9, 11, 12])
def test_evaluation_covers_each_sample_once(tmp_path, count):
    data, model = models.sentences(count), models.language_model().eval()
    given = {"compute_metrics": lambda found: {"tokens": (found.label_ids != -100).sum()}}
    trainer = trainer_for(model, None, tmp_path, given=given, per_device_eval_batch_size=2)
    batches = list(models.batches_of(data, 2, epochs=1, shuffles=False))
    losses = [model(**batch).loss.item() for batch in batches for _ in batch["labels"]]
    metrics = trainer.evaluate(data)
    assert metrics["eval_loss"] == pytest.approx(np.mean(losses))
    assert metrics["eval_tokens"] == sum(len(row["labels"]) for row in data)
    first_labels = trainer.predict(data).label_ids[:, 0]
    assert first_labels.tolist() == [row["labels"][0] for row in data]


@on_ranks(3)
@pytest.mark.parametrize("step", [3, 4])
def test_one_rank_writes_a_checkpoint_from_which_training_goes_on(tmp_path, step):
    data, own = models.sentences(SAMPLES), tmp_path / str(dist.rank())
    saving = {"save_strategy": "steps", "save_steps": step}
    first = trainer_for(models.language_model(), data, own, {"shard": True}, **saving)
    first.train()
    written = set(os.listdir(own / f"checkpoint-{step}")) - {f"rng_state_{dist.rank()}.pth"}
    assert written > {"optimizer.pt", "model.safetensors"} if dist.rank() == 0 else not written

    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    second = trainer_for(models.language_model(seed=1), data, own, {"shard": True}, **sizes)
    second.train(str(tmp_path / f"0/checkpoint-{step}"))
    models.assert_alike(second.model, first.model)


def loop(accelerator, model, optimizer, loader, weigh=lambda batch: None, clip=None):
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss, weight=weigh(batch))
                if accelerator.sync_gradients:
                    (clip or accelerator.clip_grad_norm_)(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
    return optimizer.optimizer._distopt.exchange.count


def loader_of(data, size=2, **options):
    return DataLoader(data, size, collate_fn=models.collate, **options)


def assert_loop_equals_one_process(model, expected, data, size=WHOLE):
    models.train_plainly(expected, models.batches_of(data, size, shuffles=False), decays=False)
    models.assert_alike(model, expected)


@on_ranks(1, 3)
@pytest.mark.parametrize(
    ("count", "wrap"),
    [(27, None), (30, {}), (33, None), (31, {"shard": True}), (33, {"loss_scale": 256})],
)
def test_a_loop_weighs_samples_in_a_short_window(count, wrap):
    data, model = models.sentences(count, has_classes=True), models.classifier(dist.rank())
    optimizer = models.adamw(model)
    if wrap is not None:
        dist.DistributedOptimizer(optimizer, model, **wrap)
    accelerator = hf.Accelerator(gradient_accumulation_steps=2)
    assert loop(accelerator, model, optimizer, loader_of(data, 6 // dist.size())) == 6
    assert_loop_equals_one_process(model, models.classifier(), data)


@on_ranks(3)
@pytest.mark.parametrize("source", [list, "Stream"])
def test_a_loop_weighs_tokens(source):
    data, model = models.sentences(SAMPLES), models.language_model(dist.rank())
    exchanges = loop(
        hf.Accelerator(gradient_accumulation_steps=2),
        model,
        models.adamw(model),
        loader_of(data if source is list else models.Stream(data)),
        weigh=lambda batch: (batch["labels"][:, 1:] != -100).sum(),
        clip=torch.nn.utils.clip_grad_norm_,
    )
    assert exchanges == 6
    assert_loop_equals_one_process(model, models.language_model(), data)


@on_ranks(3)
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("drops", [False, True])
def test_outside_accumulate_passes_add_up_as_in_accelerate(drops, is_stream):
    data, model = models.sentences(SAMPLES, has_classes=True), models.classifier(dist.rank())
    accelerator = hf.Accelerator()
    optimizer, loader, model = accelerator.prepare(
        models.adamw(model),
        loader_of(models.Stream(data) if is_stream else data, drop_last=drops),
        model,
    )
    for each in (loader, accelerator.skip_first_batches(loader, 0)):
        for batch in each:
            with accelerator.no_sync(model):
                accelerator.backward(model(**batch).loss / 4)
            accelerator.backward(model(**batch).loss * 3 / 4)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert_loop_equals_one_process(model, models.classifier(), data[: 24 if drops else None], 6)


@on_ranks(3)
def test_a_loop_gathers_each_sample_once():
    accelerator, found = hf.Accelerator(), {"numbers": [], "words": [], "sums": []}
    for batch in accelerator.prepare(DataLoader(range(9), 2)):
        found["numbers"] += accelerator.gather_for_metrics({"x": batch})["x"].tolist()
        found["words"] += accelerator.gather_for_metrics(list(map(str, batch.tolist())))
        found["sums"] += accelerator.gather_for_metrics(batch.sum()).tolist()
    assert found == {"numbers": [*range(9)], "words": [*"012345678"], "sums": [1, 5, 9, 13, 8]}
    assert accelerator.reduce(torch.tensor(1.0), "sum") == 3


@on_ranks(3)
def test_a_loop_goes_on_from_its_saved_state(tmp_path):
    data = models.sentences(SAMPLES, has_classes=True)
    for is_resumed in (False, True):
        model, accelerator = models.classifier(is_resumed), hf.Accelerator()
        optimizer = dist.DistributedOptimizer(models.adamw(model), model, shard=not is_resumed)
        model, optimizer = accelerator.prepare(model, optimizer)
        if is_resumed:
            accelerator.load_state(tmp_path)
        loop(accelerator, model, optimizer, loader_of(data))
        accelerator.save_state(tmp_path / "later" if is_resumed else tmp_path)
        accelerator.wait_for_everyone()
    expected = models.classifier()
    models.train_plainly(expected, models.batches_of(data, 6, 4, shuffles=False), decays=False)
    models.assert_alike(model, expected)


@on_ranks(3)
def test_the_stock_classes_refuse_a_wrapped_optimizer(tmp_path):
    import accelerate

    data, model = models.sentences(SAMPLES), models.language_model()
    with pytest.raises(dist.DistoptError, match=r"Use distopt\.torch\.huggingface\.Trainer"):
        trainer_for(model, data, tmp_path, {}, transformers.Trainer).train()
    optimizer = dist.DistributedOptimizer(models.adamw(model), model)
    with pytest.raises(dist.DistoptError, match=r"distopt\.torch\.huggingface\.Accelerator"):
        accelerate.Accelerator().prepare(optimizer)
    with pytest.raises(dist.DistoptError, match="before prepare"):
        dist.DistributedOptimizer(accelerate.Accelerator().prepare(models.adamw(model)))


@on_ranks(3)
def test_what_cannot_be_exact_is_refused():
    model, accelerator = torch.nn.Linear(1, 1), hf.Accelerator()
    with pytest.raises(dist.DistoptError, match="No optimizer is prepared"):
        accelerator.backward(accelerator.prepare(model).weight.sum())
    sampler = dist.BatchSampler(range(9), dist.plan_batches(6, 2))
    with pytest.raises(ValueError, match="divide it again"):
        accelerator.prepare(DataLoader(range(9), batch_sampler=sampler))
    optimizer = dist.DistributedOptimizer(models.adamw(model), model, backward_passes_per_step=4)
    with pytest.raises(ValueError, match="gradient_accumulation_steps is 1"):
        accelerator.prepare(optimizer)

    optimizer = dist.DistributedOptimizer(models.adamw(model), model, loss_scale=8)
    optimizer, loader = accelerator.prepare(optimizer, DataLoader(range(9), 2))
    with pytest.raises(dist.DistoptError, match="mean of its passes"), accelerator.no_sync(model):
        accelerator.backward(model.weight.sum())
    batches = iter(loader)
    next(batches), next(batches)
    with pytest.raises(dist.DistoptError, match="several batches before"):
        accelerator.backward(model.weight.sum())


@on_ranks(2)
@pytest.mark.parametrize(
    "wrap",
    [{"compression": dist.Compression.powersgd(2, 1)}, {"local_steps": dist.DiLoCo(every=3)}],
    ids=["powersgd", "diloco"],
)
def test_a_lossy_method_is_merged_before_it_is_saved_and_resumes(tmp_path, wrap):
    data, trained = models.sentences(24, has_classes=True), []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        saving = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 3}
        trainer = trainer_for(models.classifier(), data, tmp_path, wrap, **saving)
        trainer.train(checkpoint)
        trained.append(trainer.model)
    models.assert_alike(*trained, tolerance=0)
    state = trainer.model.state_dict()
    torch.testing.assert_close(state, dist.broadcast_object(state), rtol=0, atol=0)


@on_ranks(2)
def test_a_loop_with_diloco_goes_on_from_its_saved_state(tmp_path):
    data, trained = models.sentences(24, has_classes=True), []
    for is_resumed in (False, True):
        model, accelerator = models.classifier(), hf.Accelerator()
        settings = dist.DiLoCo(every=7)
        optimizer = dist.DistributedOptimizer(models.adamw(model), model, local_steps=settings)
        model, optimizer = accelerator.prepare(model, optimizer)
        if is_resumed:
            accelerator.load_state(tmp_path)
        else:
            loop(accelerator, model, optimizer, loader_of(data))
            accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
        loop(accelerator, model, optimizer, loader_of(data))
        trained.append(model)
    models.assert_alike(*trained, tolerance=0)


@on_ranks(2)
def test_a_model_that_is_prepared_after_the_optimizer_is_the_first_ranks():
    accelerator, student = hf.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    accelerator.prepare(student, torch.optim.SGD(student.parameters(), 0.1))
    teacher = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(teacher.weight, 1 + dist.rank())
    assert accelerator.prepare(teacher).weight.tolist() == [[1, 1]] * 2


@on_ranks(2)
def test_a_filler_is_refused_where_its_samples_would_count():
    accelerator, model = hf.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    loader = DataLoader(torch.ones(2, 2), 2)
    model, _, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    errors = []
    for inputs in loader:
        loss = dist.allgather(model(inputs)).logsumexp(0).mean()
        if dist.rank() == 1:
            with pytest.raises(dist.DistoptError, match="repeated samples would count") as error:
                accelerator.backward(loss)
            errors.append(error)
    assert len(errors) == dist.rank()
