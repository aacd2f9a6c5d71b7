"""What the tests of the torch.distributed transport share."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distopt.torch as dist
from distopt.torch import clipping, launches, norms
from distopt.torch.batch_norm import layer
from distopt.torch.distributed import host
from distopt.torch.distributed.link import Link
from distopt.torch.gradients import snapshot, window
from distopt.torch.replica import tensors
from gpu_marks import NEEDS_GPU, take_gpu


def on_gloo(size):
    return pytest.mark.ranks(size, transports=["torch"])


DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


def on_each_device(size):
    return lambda test: on_gloo(size)(DEVICES(test))


def restart(**settings):
    comm = list(range(dist.size()))
    dist.shutdown()
    with mock.patch.dict(os.environ, {f"DISTOPT_{k.upper()}": v for k, v in settings.items()}):
        dist.init(comm)


def use_device(device):
    if device == "cuda":
        take_gpu(dist.rank())


@contextlib.contextmanager
def traffic():
    """Lists what torch.distributed does, and what the host carries instead, with bytes."""
    sent = []

    def spy(name):
        def noted(link, tensor, *rest):
            sent.append((name, tensor.nbytes))
            real(link, tensor, *rest)

        real = getattr(Link, name)
        return noted

    def carry(group, transfer, chosen, real=host.carry):
        sent.append(("host", sum(transfer.inputs[i].nbytes for i in chosen)))
        real(group, transfer, chosen)

    spies = {name: spy(name) for name in ("sum", "broadcast", "allgather", "alltoall")}
    with mock.patch.multiple(Link, **spies), mock.patch.object(host, "carry", carry):
        yield sent


@contextlib.contextmanager
def as_on_a_device():
    """CPU tensors take the paths of a GPU's."""
    with contextlib.ExitStack() as patches:
        for module in (window, snapshot, tensors, norms, clipping, launches):
            patches.enter_context(mock.patch.object(module, "is_on_host", lambda _: False))
        patches.enter_context(mock.patch.object(layer, "_has_kernels", lambda _: True))
        kernels = torch.library.Library("aten", "IMPL")
        kernels.impl("batch_norm_backward_elemt", _batch_norm_backward_elemt, "CPU")
        patches.callback(kernels._destroy)
        yield


def _batch_norm_backward_elemt(upstream, values, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    """By the formula, since torch has this kernel for CUDA only."""
    assert counts.dtype == torch.int32
    assert {each.dtype for each in (mean, invstd, weight, sum_dy, sum_dy_xmu)} == {mean.dtype}
    dy, x, count = upstream.movedim(1, -1), values.movedim(1, -1), counts.sum()
    result = (dy - sum_dy / count - (x - mean) * invstd**2 * sum_dy_xmu / count) * invstd * weight
    return result.movedim(-1, 1).to(values.dtype)


class Launches(TorchDispatchMode):
    """Lists this thread's operations that would launch a kernel."""

    def __init__(self, least_elements=0):
        super().__init__()
        self.names, self._least = [], least_elements

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        given = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if name.startswith("_foreach") and name != "_foreach_copy_":
            kinds = {(each.device, each.dtype) for each in given}
            assert len(kinds) == 1, f"CUDA would run {name} tensor by tensor"
        if not function.is_view and any(each.numel() >= self._least for each in given):
            self.names.append(name)
        return function(*args, **(kwargs or {}))
