"""Lends TensorFlow's and JAX's tensors to PyTorch, whose NCCL then carries them."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from distopt.base.kinds import ALLREDUCE, BROADCAST
from distopt.base.log import logger
from distopt.traced.graph_calls import GraphCall
from distopt.world import lifecycle


def carries(call: GraphCall, framework: str, is_on_gpu: bool) -> bool:
    """Otherwise the core does. All ranks must get the same answer, or they raise a mismatch."""
    if call.kind not in (ALLREDUCE, BROADCAST) or call.size == 1 or not lifecycle.is_initialized():
        return False
    if is_on_gpu:
        return _has_nccl(framework)
    return lifecycle.current_world().settings.transport == "torch" and _has_torch()


def run(
    call: GraphCall,
    originals: Sequence[Any],
    lent: Sequence[Any],
    take: Callable[[Any], Any],
    watched: Sequence[Any] = (),
) -> list[Any]:
    """`lent` has the originals as `torch.from_dlpack` takes them, and `take` gets each result."""
    import torch
    from torch.utils.dlpack import from_dlpack

    from distopt.torch.tensors import requests

    tensors = list(map(from_dlpack, lent))
    results = call.run(requests, tensors, originals=originals, watched=watched)
    # The lenders know nothing of PyTorch's streams, and may use their memory again at once.
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    # PyTorch exports only from the thread's current GPU, and -1 leaves that as it is.
    with torch.cuda.device(results[0].get_device() if results else -1):
        return list(map(take, results))


@functools.cache
def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


@functools.cache
def _has_nccl(framework: str) -> bool:
    if _has_torch():
        import torch.distributed as dist
        from torch import cuda

        if dist.is_available() and dist.is_nccl_available() and cuda.is_available():
            return True
    if lifecycle.current_place().rank == 0:
        logger.warning(
            "%s's GPU tensors are exchanged through the host's memory, which is slow. Install a "
            "PyTorch that is built for CUDA, and they travel by its NCCL.",
            framework,
        )
    return False
