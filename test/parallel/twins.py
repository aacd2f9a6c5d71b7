"""A distributed model beside the same model in one process, which sees every rank's data."""

import copy
import os
from unittest import mock

import torch
from torch import nn

import distopt.torch as dist

WIDTH = 6


def mlp(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def batch(*key, rows=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return torch.randn(rows, WIDTH, generator=generator, dtype=torch.float64).to(dtype)


def mean_loss(model, inputs):
    return (model(inputs) - inputs[:, :1]).square().mean()


def momentum_with_decay(params):
    """Its update shows the size of a gradient, and whether that is zero or None."""
    return torch.optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)


def overlapping(bucket_bytes=100):
    """Optimizers that are wrapped inside overlap their exchange with backward."""
    return mock.patch.dict(
        os.environ, DISTOPT_OVERLAP="on", DISTOPT_FUSION_THRESHOLD=str(bucket_bytes)
    )


def assert_same_on_all_ranks(tensors):
    for tensor in tensors:
        own = tensor.detach().reshape(1, -1).contiguous().view(torch.uint8)
        assert torch.equal(dist.allgather(own), own.expand(dist.size(), -1))


def assert_equal_models(model, reference):
    tolerance = {"rtol": 1e-10, "atol": 1e-12}
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        is_double = param.dtype in (torch.float64, torch.complex128)
        torch.testing.assert_close(param, expected, **(tolerance if is_double else {}))
    assert_same_on_all_ranks(model.parameters())


class Twins:
    def __init__(self, model=None, make=momentum_with_decay, **options):
        self.model = mlp() if model is None else model
        self.reference = copy.deepcopy(self.model)
        self.plain = make(self.reference.parameters())
        self.optimizer = dist.DistributedOptimizer(
            make(self.model.parameters()), self.model.named_parameters(), **options
        )
        self.dtype = next(self.model.parameters()).dtype
        self.steps = 0

    def loss(self, model, rank, number=0):
        return mean_loss(model, batch(self.steps, rank, number, dtype=self.dtype))

    def backward(self, loss_of=None, number=0):
        """One pass on this rank, and the mean of all ranks' passes in the reference."""
        loss_of = loss_of or (lambda model, rank: self.loss(model, rank, number))
        loss_of(self.model, dist.rank()).backward()
        (sum(loss_of(self.reference, rank) for rank in range(dist.size())) / dist.size()).backward()

    def weighted_backward(self, rows_of):
        """`rows_of(rank)` lists the sizes of that rank's micro-batches."""
        batches = [
            [
                batch(self.steps, rank, number, rows=rows, dtype=self.dtype)
                for number, rows in enumerate(rows_of(rank))
            ]
            for rank in range(dist.size())
        ]
        for inputs in batches[dist.rank()]:
            self.optimizer.backward(mean_loss(self.model, inputs), weight=len(inputs))
        whole = torch.cat([inputs for own in batches for inputs in own])
        mean_loss(self.reference, whole).backward()

    def step(self):
        self.optimizer.step()
        self.plain.step()
        self.steps += 1

    def zero_grad(self, **options):
        self.optimizer.zero_grad(**options)
        self.plain.zero_grad(**options)

    def train(self, steps=3, loss_of=None):
        for _ in range(steps):
            self.zero_grad()
            self.backward(loss_of)
            self.step()
        self.check()

    def check(self):
        assert_equal_models(self.model, self.reference)

    def check_gradients(self):
        for param, expected in zip(
            self.model.parameters(), self.reference.parameters(), strict=True
        ):
            torch.testing.assert_close(param.grad, expected.grad, rtol=1e-10, atol=1e-12)


def layers(count=4):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(count))
    ).double()


def overlapped(model=None, bucket_bytes=300, **options):
    """By default, with a bucket for each layer."""
    with overlapping(bucket_bytes):
        return Twins(layers() if model is None else model, **options)
