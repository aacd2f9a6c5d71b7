"""Hugging Face scripts under each launcher, against the stock Trainer in one process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness.jobs import Jobs
from harness.launchers import MPICH, NO_MPI
from launchers.support import PLAIN, free_port, module_launcher
from manual import recipes
from parallel.test_finetune_example import write_inputs

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
_SECONDS = 240
_ADAPTER = "adapter/adapter_model.safetensors"
_TRAINING = """
    import sys
    import huggingface_models as models

    folder, batch, passes, *checkpoint = sys.argv[1:]
    model, data = models.gpt2(), models.sentences(27)
    if folder == "stock":
        from transformers import Trainer
        optimizer = models.adamw(model)
    else:
        import distopt.torch as dist
        from distopt.torch.huggingface import Trainer
        dist.init()
        optimizer = dist.DistributedOptimizer(models.adamw(model), model, shard=True)
    arguments = models.arguments(
        folder,
        per_device_train_batch_size=int(batch),
        gradient_accumulation_steps=int(passes),
        per_device_eval_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        load_best_model_at_end=True,
    )
    given = model, arguments, models.collate, data, data[:5]
    Trainer(*given, optimizers=(optimizer, None)).train(*checkpoint)
"""
_REFUSED = """
    import os, pytest, transformers
    from unittest import mock
    import distopt.torch as dist
    import huggingface_models as models

    dist.init()
    model, named = models.language_model(), "Use distopt.torch.huggingface.Trainer"
    with pytest.raises(ValueError, match=named), mock.patch.dict(os.environ):
        models.arguments("run", use_cpu=True)
    arguments, data = models.arguments("run"), models.sentences(4)
    optimizers = dist.DistributedOptimizer(models.adamw(model), model), None
    with pytest.raises(dist.DistoptError, match=named):
        transformers.Trainer(model, arguments, None, data, optimizers=optimizers).train()

    from distopt.torch.huggingface import Trainer

    with pytest.raises(dist.DistoptError, match="before you make TrainingArguments"):
        Trainer(model, arguments)
"""
_MANUAL = f"""
    for recipe in {recipes("huggingface")!r}:
        given = {{"train_set": data, "test_set": data, "collate": models.collate}}
        exec(recipe, given | {{"model": (model := models.gpt2())}})
        assert not model.lm_head.weight.equal(models.gpt2().lm_head.weight)
"""
_EXAMPLE = f"""
    import contextlib, io, runpy

    sys.path.append({str(ROOT / "examples")!r})
    sys.argv[1:] = ["text.txt", "--model=model", "--lr=0.05", "--steps=5", "--save=adapter"]
    sys.argv.append(f"--micro-batch={{batch}}")
    with contextlib.redirect_stdout(io.StringIO()):
        runpy.run_path({str(ROOT / "examples/lora.py")!r}, run_name="__main__")
"""


def results_in(folder):
    last = folder / "checkpoint-6"
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logged = [row[key] for row in history for key in keys if key in row]
    return load_file(last / "model.safetensors"), logged


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The folder of a run without distopt. The example's adapter lies beside it."""
    folder = tmp_path_factory.mktemp("one process")
    jobs = Jobs(PLAIN, folder)
    try:
        write_inputs(folder)
        outcome = jobs.run(_TRAINING + _EXAMPLE, None, args=["stock", 12, 1], timeout=_SECONDS)
        assert outcome.status == 0
    finally:
        jobs.close()
    return folder / "stock"


def assert_equals(stock, folder, outcome, steps):
    assert outcome.status == 0 and outcome.output.count("'grad_norm'") == steps
    (weights, logged), (expected_weights, expected) = results_in(folder), results_in(stock)
    np.testing.assert_allclose(logged, expected, rtol=1e-4)
    for name, value in expected_weights.items():
        np.testing.assert_allclose(weights[name], value, rtol=0, atol=1e-5)


def test_a_run_moves_from_mpirun_to_distoptrun_and_other_ranks(jobs, tmp_path, stock):
    """Imports are what takes time, so these jobs also cover the refusals, example and manual."""
    program, arguments = _REFUSED + _TRAINING, ["three", 2, 2]
    outcome = jobs.run(program, 3, args=arguments, launcher=MPICH, timeout=_SECONDS)
    assert_equals(stock, tmp_path / "three", outcome, 6)

    shutil.copytree(stock.parent / "model", tmp_path / "model")
    shutil.copy(stock.parent / "text.txt", tmp_path)
    program, arguments = _TRAINING + _EXAMPLE + _MANUAL, ["two", 2, 3, "three/checkpoint-4"]
    outcome = jobs.run(program, 2, args=arguments, launcher=NO_MPI, timeout=_SECONDS)
    assert_equals(stock, tmp_path / "two", outcome, 2)
    adapter = load_file(tmp_path / _ADAPTER)
    for name, value in load_file(stock.parent / _ADAPTER).items():
        assert np.abs(value).max() > 0.01
        np.testing.assert_allclose(adapter[name], value, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["torchrun", "accelerate"])
def test_their_own_launchers_go_on_from_a_stock_checkpoint(jobs, tmp_path, stock, name):
    endpoint = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # On the CPU, accelerate starts processes only by this flag.
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    launcher = {
        "torchrun": module_launcher("torch.distributed.run", "--nproc-per-node=2", *endpoint),
        "accelerate": module_launcher("accelerate.commands.launch", *flags),
    }[name]
    shutil.copytree(stock / "checkpoint-2", tmp_path / "start")
    outcome = jobs.run(_TRAINING, args=[name, 3, 2, "start"], launcher=launcher, timeout=_SECONDS)
    assert_equals(stock, tmp_path / name, outcome, 4)
