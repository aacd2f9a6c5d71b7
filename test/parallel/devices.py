"""What the tests of the torch.distributed transport share."""

import contextlib
import os
from unittest import mock

import pytest
import torch

import distopt.torch as dist
from distopt.torch.distributed import host
from distopt.torch.distributed.link import Link


def on_gloo(size):
    return pytest.mark.ranks(size, transports=["torch"])


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPUs")


def on_each_device(size):
    devices = pytest.mark.parametrize(
        "device", ["cpu", pytest.param("cuda", marks=needs_gpus(size))]
    )
    return lambda test: on_gloo(size)(devices(test))


def restart(**settings):
    comm = dist.global_process_set.mpi_comm
    dist.shutdown()
    with mock.patch.dict(os.environ, {f"DISTOPT_{k.upper()}": v for k, v in settings.items()}):
        dist.init(comm)


def use_device(device):
    if device == "cuda":
        torch.cuda.set_device(dist.rank() % torch.cuda.device_count())


@contextlib.contextmanager
def traffic():
    """Lists what torch.distributed does, and what the host carries instead, with bytes."""
    sent = []

    def spy(name):
        def noted(link, tensor, *rest):
            is_for_owner = name == "sum" and rest[0] is not None
            sent.append(("sum for its owner" if is_for_owner else name, tensor.nbytes))
            real(link, tensor, *rest)

        real = getattr(Link, name)
        return noted

    def carry(group, transfer, chosen, real=host.carry):
        sent.append(("host", sum(transfer.inputs[i].nbytes for i in chosen)))
        real(group, transfer, chosen)

    spies = {name: spy(name) for name in ("sum", "broadcast", "allgather", "alltoall")}
    with mock.patch.multiple(Link, **spies), mock.patch.object(host, "carry", carry):
        yield sent
