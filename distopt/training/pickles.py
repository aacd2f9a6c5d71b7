"""Keeps what users pickle independent of where distopt defines it."""

import importlib
import inspect
import sys

# Pickles of the first release name the private module that defined a class then.
_MOVED = {
    "distopt.batches": "distopt.training.batches",
    "distopt.batches.evaluation": "distopt.training.batches.evaluation",
    "distopt.batches.plan": "distopt.training.batches.plan",
    "distopt.batches.sampler": "distopt.training.batches.sampler",
    "distopt.clipping": "distopt.training.clipping",
    "distopt.errors": "distopt.base.errors",
    "distopt.keras.compression": "distopt.collectives.compression",
    "distopt.loss_scale": "distopt.training.loss_scale",
    "distopt.not_offered": "distopt.base.not_offered",
    "distopt.tensorflow.compression": "distopt.collectives.compression",
    "distopt.torch.compression": "distopt.collectives.compression",
}
_published: set[str] = set()


def publish(module_name: str) -> None:
    """Has pickles and tracebacks name a public module's classes by that module.

    Call it at the module's end. A class that an earlier module has published stays that one's.
    """
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        is_own_name = inspect.isclass(value) and value.__qualname__ == name
        if is_own_name and value.__module__ not in _published:
            value.__module__ = module_name
    _published.add(module_name)


def register_former_modules() -> None:
    for former, present in _MOVED.items():
        sys.modules[former] = importlib.import_module(present)
