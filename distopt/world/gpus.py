"""Gives each rank of a host a GPU of its own, in every framework, whenever that is imported.

The choice is made only as a framework starts CUDA. Until then a script may still choose for itself,
or change `CUDA_VISIBLE_DEVICES`, and one that stays on the CPU never starts it.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import wrapt

from distopt.base.log import logger
from distopt.world.topology import Place

_place = Place()


def share_among_ranks(place: Place, may_grow: bool) -> None:
    global _place
    _place = place
    if place.size > 1 or may_grow:
        # TensorFlow would reserve nearly all memory, and leave none to NCCL.
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if place.local_size > 1 or may_grow:
        _hook_frameworks()


def count() -> int:
    """The GPUs that CUDA shows this process. This starts the driver."""
    found = ctypes.c_int()
    _driver().cuDeviceGetCount(ctypes.byref(found))
    return found.value


def uuid_of(index: int) -> str:
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    _driver().cuDeviceGet(ctypes.byref(device), index)
    _driver().cuDeviceGetUuid(uuid, device)
    return uuid.raw.hex()


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    return driver


@functools.cache
def _hook_frameworks() -> None:
    wrapt.register_post_import_hook(_choose_in_torch, "torch")
    wrapt.register_post_import_hook(_choose_in_tensorflow, "tensorflow.python.eager.context")
    wrapt.register_post_import_hook(_choose_in_jax, "jax")


def _own_of(gpus: int) -> int:
    """Where a launcher shows each rank one GPU, that is number 0 for all."""
    return _place.local_rank % max(gpus, 1)


def _choose_in_torch(torch: Any) -> None:
    """It stays the script's choice which GPUs it uses beside the current one."""
    if not (cuda := torch.cuda).is_initialized():
        cuda._lazy_call(lambda: cuda.set_device(_own_of(cuda.device_count())))


def _choose_in_tensorflow(module: Any) -> None:
    def hide_the_others(context: Any) -> None:
        gpus = context.list_physical_devices("GPU")
        if len(gpus) < 2 or context.get_visible_devices("GPU") != gpus:
            return
        try:
            context.set_visible_devices(gpus[_own_of(len(gpus))], "GPU")
        except RuntimeError:
            logger.warning(
                "TensorFlow has run an operation before init(), and so uses GPU 0 on every rank. "
                "Call init() first."
            )

    def list_devices(original: Callable[..., None], context: Any, args: Any, kwargs: Any) -> None:
        listed = context._physical_devices
        original(*args, **kwargs)
        if context._physical_devices is not listed:
            hide_the_others(context)

    wrapt.wrap_function_wrapper(module.Context, "_initialize_physical_devices", list_devices)
    if (context := module.context_safe()) and context._physical_devices is not None:
        hide_the_others(context)


def _choose_in_jax(jax: Any) -> None:
    bridge = jax._src.xla_bridge

    def start(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
        if args == ("cuda",) and bridge.CUDA_VISIBLE_DEVICES.value == "all":
            gpus = count()
            jax.config.update("jax_cuda_visible_devices", str(_own_of(gpus)))
            if gpus < _place.local_size:
                # The first rank would reserve three quarters of a GPU that others may need too.
                os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        return original(*args, **kwargs)

    if not bridge.backends_are_initialized():
        wrapt.wrap_function_wrapper(bridge, "_init_backend", start)
    elif jax.default_backend() == "gpu" and jax.config.jax_default_device is None:
        devices = jax.local_devices()
        jax.config.update("jax_default_device", devices[_own_of(len(devices))])
