"""Which tests need a GPU, and how several ranks share one."""

import os

import pytest
import torch

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU"),
]


def needs_gpu(test):
    for mark in NEEDS_GPU:
        test = mark(test)
    return test


def take_gpu(rank):
    """NCCL refuses two ranks on one GPU, unless it believes them to be on different hosts."""
    host, index = divmod(rank, torch.cuda.device_count())
    os.environ.setdefault("NCCL_HOSTID", f"host{host}")
    os.environ.setdefault("NCCL_NET", "Socket")
    torch.cuda.set_device(index)
