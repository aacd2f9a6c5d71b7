"""Sparse gradients reach the optimizer with the rows and values that one process would have."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import Twins, overlapping


def embedding(rows=12):
    torch.manual_seed(0)
    return nn.Embedding(rows, 3, sparse=True).double()


def sparse_adam(params):
    return torch.optim.SparseAdam(list(params), lr=0.1)


def lookup_loss(table, step, rank):
    """Some tokens are masked, which gives rows that are there and zero."""
    draw = random.Random(step * 10 + rank)
    tokens = torch.tensor([draw.randrange(12) for _ in range(draw.randrange(5))], dtype=torch.long)
    return (table(tokens).sin().sum(1) * (tokens % 3 != step % 3)).sum()


@pytest.mark.ranks(1, 2, 3, transports=["auto", "torch"])
@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_adam_moves_the_rows_that_any_rank_has_used(as_dense):
    tables = nn.ModuleList([embedding(), embedding(), embedding()])
    twins = Twins(tables, sparse_adam, sparse_as_dense=as_dense)

    def loss_of(tables, rank):
        used = tables[:2] if rank == twins.steps % 3 else tables[:1]
        return sum(lookup_loss(table, twins.steps, rank) for table in used)

    for _ in range(6):
        twins.zero_grad()
        for _ in range(1 + twins.steps % 2):
            twins.backward(loss_of)
        for param, expected in zip(tables.parameters(), twins.reference.parameters(), strict=True):
            assert (param.grad is None) == (expected.grad is None)
            if param.grad is not None:
                torch.testing.assert_close(param.grad.coalesce(), expected.grad.coalesce())
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_only_the_used_rows_travel():
    seen = []
    spy = mock.Mock(spec=["compress", "decompress"])
    spy.compress = lambda tensor: (seen.append(tuple(tensor.shape)) or tensor, None)
    spy.decompress = lambda tensor, _: tensor
    for as_dense in (False, True):
        twins = Twins(embedding(1000), sparse_adam, compression=spy, sparse_as_dense=as_dense)
        twins.train(1, lambda table, rank: table(torch.tensor([rank, 999, 999])).sin().sum())
    assert seen == [(3, 3), (1000, 3)]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("clip", [dist.ClipNorm(0.1), dist.ClipValue(0.05), dist.ClipAdaptive(0.1)])
def test_weights_a_loss_scale_and_a_clip_keep_the_rows(clip):
    twins = Twins(embedding(), sparse_adam, clip=clip, loss_scale=64)
    for step in range(5):
        twins.zero_grad()
        twins.optimizer.backward(lookup_loss(twins.model, step, dist.rank()), 1 + dist.rank())
        total = sum(lookup_loss(twins.reference, step, r) * (1 + r) for r in range(dist.size()))
        (total / sum(range(1 + dist.size()))).backward()
        weight = twins.reference.weight
        weight.grad = weight.grad.coalesce()
        values, rows = weight.grad._values(), weight.grad.indices()[0]
        if isinstance(clip, dist.ClipNorm):
            values *= (0.1 / (values.norm() + 1e-6)).clamp(max=1)
        elif isinstance(clip, dist.ClipValue):
            values.clamp_(-0.05, 0.05)
        else:
            limit = 0.1 * weight.detach()[rows].norm(dim=1, keepdim=True)
            values *= (limit / values.norm(dim=1, keepdim=True)).clamp(max=1)
        twins.step()
        twins.check_gradients()
    twins.check()


@pytest.mark.ranks(2, 3)
def test_beside_dense_gradients_and_with_two_sparse_axes():
    model = nn.ModuleList([embedding(), embedding(), nn.Linear(3, 3).double(), embedding()])
    with overlapping():
        twins = Twins(model, lambda params: torch.optim.SGD(params, lr=0.1))

    def loss_of(model, rank):
        tied, table, linear, gathered = model
        hidden = linear(tied(torch.tensor([rank, 5])) + table(torch.tensor([7, rank])))
        hidden = hidden + gathered.weight.gather(0, torch.tensor([[1, rank, 4]]), sparse_grad=True)
        return (hidden @ tied.weight.T if rank == 1 else hidden).sin().sum()

    twins.train(6, loss_of)
    assert [each.weight.grad.is_sparse for each in model] == [False, True, False, True]
    assert model[3].weight.grad.sparse_dim() == 2


@pytest.mark.ranks(2)
def test_tables_of_different_sizes_are_refused():
    twins = Twins(embedding(12 + dist.rank()), sparse_adam, broadcast=False)
    with pytest.raises(dist.MismatchError, match=r"\(12, 3\).*\(13, 3\)"):
        twins.model(torch.tensor([1])).sum().backward()


@pytest.mark.ranks(2)
def test_a_model_with_summed_sparse_gradients_can_be_converted():
    model = torch.nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    optimizer = dist.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 1), model, op=dist.Sum
    )
    model(torch.tensor([0, 1 + dist.rank()])).sum().backward()
    optimizer.step()
    assert model.cpu().double().weight.flatten().tolist() == [-2, -1, -1, 0]
