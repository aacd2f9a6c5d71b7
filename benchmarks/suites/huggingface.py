"""A step of Hugging Face's Trainer on 2 ranks."""

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import peft
import torch
import transformers

import distopt.torch as dist
from benchmarks.known_models import TOKENS, WORDS, gpt2
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row
from benchmarks.torch_models import LEARNING_RATE
from distopt.torch.huggingface import Trainer

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_TARGET = 1.15


class _Stepper(transformers.TrainerCallback):
    """Runs `train()` in a thread, one update for each call, so that trainers can take turns."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._meeting, self._is_over = threading.Barrier(2), False
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        self._training = ThreadPoolExecutor(1).submit(trainer.train)
        self._training.add_done_callback(lambda _: self._meeting.abort())
        self._meet()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._meeting.wait()
        self._meeting.wait()
        control.should_training_stop = self._is_over

    def __call__(self) -> None:
        self._meet()
        self._meet()

    def close(self) -> None:
        self._is_over = True
        self._meet()
        self._training.result()

    def _meet(self) -> None:
        try:
            self._meeting.wait()
        except threading.BrokenBarrierError:
            self._training.result()


def _trainer(kind: type, has_lora: bool, folder: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    model = gpt2()
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(WORDS, (4096, TOKENS))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        learning_rate=LEARNING_RATE,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    return kind(model, arguments, train_dataset=data)


def _rows(case: str, has_lora: bool, folder: str, seconds: float) -> Iterator[Row]:
    trainers = {"distopt": _trainer(Trainer, has_lora, folder)}
    if not has_lora:
        trainers["sharded"] = sharded = _trainer(Trainer, has_lora, folder)
        dist.DistributedOptimizer(sharded.create_optimizer(), sharded.model, shard=True)
    for megabytes in (25,) if has_lora else (25, 1024):
        settings = {"ddp_find_unused_parameters": False, "ddp_bucket_cap_mb": megabytes}
        trainers[f"DDP: {megabytes}"] = _trainer(transformers.Trainer, has_lora, folder, **settings)
    with contextlib.ExitStack() as running:
        contenders = {}
        for name, trainer in trainers.items():
            step = running.enter_context(contextlib.closing(_Stepper(trainer)))
            contenders[name] = Contender(step)
            if name.startswith("DDP"):
                contenders[f"{name}, not pinned"] = Contender(step, pinned=False)
        timings = interleave(contenders, seconds)
    yield timings.compare(case, "DDP", None if has_lora else _TARGET)
    if not has_lora:
        yield timings.compare(f"{case}, sharded", "DDP", _TARGET, ours="sharded")


def run() -> Iterator[Row]:
    dist.init()
    with process_group(), tempfile.TemporaryDirectory() as folder:
        yield from _rows("GPT-2", False, folder, 15)
        yield from _rows("GPT-2 with LoRA", True, folder, 5)
