"""Keeps a wrapped optimizer out of the stock `transformers.Trainer` and `accelerate.Accelerator`.

Under mpirun they take each rank for a job of its own, so all would train on the same samples. Under
torchrun they exchange the gradients a second time.
"""

import sys
from collections.abc import Callable
from typing import Any

import wrapt

from distopt.base.errors import DistoptError

_REMEDY = (
    "Use distopt.torch.huggingface.Trainer in place of transformers.Trainer, or "
    "distopt.torch.huggingface.Accelerator in place of accelerate.Accelerator"
)
_REFUSAL = (
    "With a DistributedOptimizer on several ranks, Hugging Face's own classes would train all "
    f"ranks on the same samples, or exchange each gradient twice. {_REMEDY}"
)


def watch_for_accelerate() -> None:
    wrapt.register_post_import_hook(_guard, "accelerate.accelerator")


def refuse_prepared(optimizer: Any) -> None:
    module = sys.modules.get("accelerate.optimizer")
    if module and isinstance(optimizer, module.AcceleratedOptimizer):
        raise DistoptError(f"{_REFUSAL}, and wrap the optimizer before prepare().")


def _guard(module: Any) -> None:
    wrapt.wrap_function_wrapper(module.Accelerator, "prepare_optimizer", _prepare_optimizer)
    wrapt.wrap_function_wrapper(module.PartialState, "__init__", _start_state)


def _prepare_optimizer(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    pipeline = getattr(args[0] if args else kwargs.get("optimizer"), "_distopt", None)
    if pipeline and not pipeline.options.rule.is_alone:
        raise DistoptError(f"{_REFUSAL}.")
    return original(*args, **kwargs)


def _start_state(original: Callable[..., None], _: Any, args: Any, kwargs: Any) -> None:
    """On CPUs under mpirun, accelerate fails before it is given any optimizer."""
    try:
        original(*args, **kwargs)
    except ValueError as error:
        if "MASTER_ADDR" not in str(error):
            raise
        raise ValueError(f"{error}. {_REMEDY}. They need no address.") from None
