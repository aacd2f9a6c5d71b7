"""What the tests of FusedAdamSWA share."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch

from distopt.torch.fused import FusedAdamSWA, cpu, devices, foreach
from gpu_marks import NEEDS_GPU

SHAPES = [(7, 5), (), (0, 3), (1100,)]
FORMS = ["cpu", "foreach", "interpreter", pytest.param("cuda", marks=NEEDS_GPU)]


@functools.cache
def interpreted_kernel():
    """A second copy of the kernel's module, since Triton decides when a function is defined."""
    importlib.import_module("distopt.torch.fused.triton_kernel")
    spec = importlib.util.find_spec("distopt.torch.fused.triton_kernel")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def running_as(form):
    """Sends updates to one form of the kernel, and gives the device for its tensors."""
    with contextlib.ExitStack() as stack:
        update = {"cpu": cpu.update, "foreach": foreach.update}.get(form)
        if form == "interpreter":
            from distopt.torch.fused import cuda

            stack.enter_context(mock.patch.object(cuda, "triton_kernel", interpreted_kernel()))
            update = functools.partial(cuda.update, done=[])
        if update:
            stack.enter_context(mock.patch.object(devices, "update_for", lambda _: update))
        yield "cuda" if form == "cuda" else "cpu"


class Run:
    """An optimizer and its three lists, with repeatable values and gradients."""

    def __init__(self, dtypes=None, shapes=SHAPES, device="cpu", seed=0, decay=0.9, **options):
        master, compute, average = dtypes or (torch.float32, torch.bfloat16, torch.float32)
        random = torch.Generator().manual_seed(seed)
        self.masters = [torch.randn(shape, generator=random).to(device, master) for shape in shapes]
        self.computes = [each.to(compute, copy=True).requires_grad_() for each in self.masters]
        self.averages = [torch.full_like(each, torch.nan, dtype=average) for each in self.masters]
        self.optimizer = FusedAdamSWA(*self.lists(), decay, **{"lr": 0.01} | options)

    def lists(self):
        return self.masters, self.computes, self.averages

    def step(self, number, absent=(), **options):
        give_gradients(self.computes, number, absent)
        self.optimizer.step(**options)
        return self

    def steps(self, numbers):
        for number in numbers:
            self.step(number)
        return self


def give_gradients(tensors, seed, absent=()):
    random = torch.Generator().manual_seed(1000 + seed)
    for index, tensor in enumerate(tensors):
        values = torch.randn(tensor.shape, generator=random).bfloat16()
        tensor.grad = None if index in absent else values.to(tensor.device, tensor.dtype)


def everything(optimizer):
    """A copy of all that a step or a load can change."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = [optimizer.state.get(param, {}) for param in params]
    tensors = params + optimizer._extra_weights()
    tensors += [state[name] for state in states if state for name in ("exp_avg", "exp_avg_sq")]
    return {
        "tensors": [tensor.detach().to("cpu", copy=True) for tensor in tensors],
        "steps": [state.get("step", 0) for state in states],
        "groups": [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            | {"adam_math_mode": int(group["adam_math_mode"])}
            for group in optimizer.param_groups
        ],
    }
