"""The collectives' gradients, against one process that holds every rank's input and loss."""

import pytest
import torch

import distopt.torch as dist
from collective_cases import OPS
from distopt import Average, Max, Min, Product, Sum

_COMBINE = {
    Average: torch.mean,
    Sum: torch.sum,
    Min: torch.amin,
    Max: torch.amax,
    Product: torch.prod,
}


def assert_like_one_process(
    collective, reference, shape_of=lambda rank: (5, 2), dtype=torch.double
):
    """`reference(inputs, rank)` is that rank's result. Second derivatives are compared too."""
    generator, rank = torch.Generator().manual_seed(0), dist.rank()
    inputs = [
        torch.randn(shape_of(peer), dtype=dtype, generator=generator).requires_grad_()
        for peer in range(dist.size())
    ]

    def loss(result, peer):
        weights = torch.arange(result.numel()).view(result.shape) + peer
        return (result.sin() * weights).real.sum()

    total = sum(loss(reference(inputs, peer), peer) for peer in range(dist.size()))
    first = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
    penalty = sum(gradient.square().real.sum() for gradient in first)
    second = torch.autograd.grad(penalty, inputs, materialize_grads=True)

    own = inputs[rank].detach().requires_grad_()
    result = collective(own)
    torch.testing.assert_close(result, reference(inputs, rank))
    [gradient] = torch.autograd.grad(loss(result, rank), own, create_graph=True)
    torch.testing.assert_close(gradient, first[rank])
    [curvature] = torch.autograd.grad(gradient.square().real.sum(), own)
    torch.testing.assert_close(curvature, second[rank])


@pytest.mark.ranks
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_reductions(op):
    factors = {"op": op, "prescale_factor": -0.5, "postscale_factor": 3.0}

    def whole(inputs, _):
        return _COMBINE[op](torch.stack(inputs) * -0.5, 0) * 3

    def share(inputs, rank):
        return whole(inputs, rank).tensor_split(dist.size())[rank]

    for dtype in (torch.double,) if op in (Min, Max) else (torch.double, torch.cdouble):
        assert_like_one_process(lambda x: dist.allreduce(x, **factors), whole, dtype=dtype)
        assert_like_one_process(lambda x: dist.reducescatter(x, **factors), share, dtype=dtype)
    assert_like_one_process(lambda x: dist.allreduce(x, name="x", **factors), whole, lambda _: ())


@pytest.mark.ranks
def test_moves():
    size, root = dist.size(), dist.size() - 1
    assert_like_one_process(lambda x: dist.broadcast(x, root), lambda inputs, _: inputs[root])
    assert_like_one_process(
        dist.allgather, lambda inputs, _: torch.cat(inputs), lambda rank: ((rank + 2) % 3, 2)
    )
    assert_like_one_process(dist.allgather, lambda inputs, _: torch.stack(inputs), lambda _: ())
    splits = [[(sender + 2 * peer + 1) % 3 for peer in range(size)] for sender in range(size)]
    assert_like_one_process(
        lambda x: dist.alltoall(x, splits[dist.rank()])[0],
        lambda inputs, rank: torch.cat([x.split(splits[i])[rank] for i, x in enumerate(inputs)]),
        lambda rank: (sum(splits[rank]), 2),
    )


@pytest.mark.ranks(2, 3)
def test_a_group_with_integers_constants_and_unused_results():
    def collective(x):
        group = [torch.tensor([2]), x, x * 3, torch.ones(1)]
        count, first, second, _ = dist.grouped_allreduce(group, op=Sum)
        return dist.grouped_allgather([count, second if dist.rank() else first])[1] * count

    def reference(inputs, _):
        total = sum(inputs)
        return torch.cat([total] + [total * 3] * (len(inputs) - 1)) * 2 * len(inputs)

    assert_like_one_process(collective, reference)


@pytest.mark.ranks(2)
def test_ranks_that_tie_share_the_gradient():
    x = torch.ones(1, requires_grad=True)
    dist.allreduce(x, op=Max).backward()
    assert x.grad.item() == 1  # two losses, half of each


@pytest.mark.ranks(2)
def test_results_may_be_changed_in_place():
    x = torch.ones(2, requires_grad=True)
    dist.allgather(x).mul_(3).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.ranks(2)
def test_autograd_notices_an_in_place_collective():
    for change in (dist.allreduce_, lambda tensor: dist.broadcast_(tensor, 0)):
        for saved in (torch.ones(2), torch.ones(4)[::2]):
            loss = (torch.ones(2, requires_grad=True) * saved).sum()
            change(saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.ranks(2)
def test_inside_a_compiled_function():
    @torch.compile(backend="aot_eager")
    def function(x):
        count = dist.allreduce_(torch.ones(()), op=Sum) + dist.allreduce(torch.ones(()))
        return dist.allgather(dist.allreduce(x * 2, op=Sum)).sum() * count

    for _ in range(2):
        x = torch.full((2,), dist.rank() + 1.0, requires_grad=True)
        loss = function(x)
        loss.backward()
        assert (loss.item(), x.grad.tolist()) == (72, [24, 24])


@pytest.mark.ranks(2)
def test_each_result_of_a_group_may_have_its_own_backward_pass():
    for collective, expected in [
        (dist.grouped_allreduce, 1),
        (dist.grouped_allgather, 2),
        (dist.grouped_reducescatter, 0.5),
    ]:
        inputs = [torch.ones(2, requires_grad=True) for _ in range(3)]
        for result in collective(inputs):
            result.sum().backward()
        assert [each.grad.tolist() for each in inputs] == [[expected] * 2] * 3
