"""Tells accelerate who is in the job, whichever launcher has started it."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from accelerate import DistributedType, PartialState
from accelerate.utils import patch_environment

import distopt.torch as dist
from distopt.base.errors import DistoptError
from distopt.world.lifecycle import is_worker

_DIVIDING_THE_MODEL = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)


def show_job_to_accelerate() -> None:
    """`TrainingArguments` make accelerate's state anew, before any `Trainer` exists."""
    wrapt.wrap_function_wrapper(PartialState, "__init__", _start_state)


def check_job(accelerator: Any) -> None:
    dist.init()
    layout = accelerator.parallelism_config
    if accelerator.distributed_type in _DIVIDING_THE_MODEL or (
        layout and layout.total_size != layout.dp_replicate_size
    ):
        raise ValueError(
            "distopt keeps the whole model on every rank, so it takes no FSDP, DeepSpeed, "
            "Megatron-LM or parallelism_config. Remove that setting. To divide the optimizer's "
            "state, wrap it with shard=True."
        )
    if (accelerator.process_index, accelerator.num_processes) != (dist.rank(), dist.size()):
        raise DistoptError(
            f"This is rank {dist.rank()} of {dist.size()}, but accelerate takes it for process "
            f"{accelerator.process_index} of {accelerator.num_processes}. Import "
            "distopt.torch.huggingface before you make TrainingArguments or use accelerate."
        )


def _start_state(original: Callable[..., None], state: Any, args: Any, kwargs: Any) -> None:
    if state.initialized or is_worker():
        return original(*args, **kwargs)
    dist.init()
    if dist.size() == 1:
        return original(*args, **kwargs)
    options = dict(kwargs)
    # Unless it is told to use the CPU, accelerate sees no other rank on a host without GPUs.
    cpu = (args[0] if args else options.pop("cpu", False)) or state.default_device.type == "cpu"
    variables: dict[str, object] = {
        "RANK": dist.rank(),
        "WORLD_SIZE": dist.size(),
        "LOCAL_RANK": dist.local_rank(),
        "LOCAL_WORLD_SIZE": dist.local_size(),
        "OMP_NUM_THREADS": torch.get_num_threads(),
    }
    if not torch.distributed.is_initialized() and options.get("backend") in (None, "distopt"):
        torch.distributed.init_process_group("distopt")
    if torch.distributed.is_initialized():
        options["backend"] = None
        variables |= {"MASTER_ADDR": "unused", "MASTER_PORT": "unused"}
    with patch_environment(**variables):
        return original(cpu, **options)
