"""What the suites on GPUs share. BENCHMARK_DEVICE=cpu tries them out where there is none."""

import os
from collections.abc import Callable

import torch
from mpi4py import MPI

from benchmarks.measure import Contender
from gpu_marks import take_gpu

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda")


def use_own_gpu() -> str:
    """Returns what the ranks run on."""
    if DEVICE != "cuda":
        return "the CPU"
    take_gpu(MPI.COMM_WORLD.rank)
    count = min(torch.cuda.device_count(), MPI.COMM_WORLD.size)
    return f"{count} x {torch.cuda.get_device_name()}"


def timed(call: Callable[[], object]) -> Contender:
    """The host runs ahead of the GPU, as in training, and waits for it only when a turn is over."""
    return Contender(call, pinned=False, finish=getattr(torch, DEVICE).synchronize)
