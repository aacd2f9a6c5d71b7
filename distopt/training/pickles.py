"""Lets pickles of format 1 load: they name the private module that defined a class then."""

import importlib
import sys

_MOVED = (
    "batches",
    "batches.evaluation",
    "batches.plan",
    "batches.sampler",
    "clipping",
    "loss_scale",
)


def register_former_modules() -> None:
    for name in _MOVED:
        sys.modules[f"distopt.{name}"] = importlib.import_module(f"distopt.training.{name}")
