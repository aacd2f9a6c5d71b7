import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import distopt.torch as dist
from twins import Twins, assert_same_on_all_ranks, mlp


def clip_adaptively(params, factor, eps):
    """Brock et al. (2021), one unit at a time."""
    for param in params:
        weight, gradient = param.detach(), param.grad
        for w, g in zip(weight, gradient, strict=True) if param.dim() > 1 else [(weight, gradient)]:
            limit = factor * max(w.norm().item(), eps)
            if g.norm() > limit:
                g *= limit / max(g.norm().item(), 1e-6)


class SoftSign(dist.Clip):
    def apply(self, gradients):
        gradients.scale(1 / gradients.norm(1))
        gradients.map(lambda values: values / (0.01 + values.abs()))
        gradients.scale(2 / gradients.norm(1))


def soft_sign(params):
    total = sum(param.grad.abs().sum() for param in params)
    for param in params:
        param.grad = nn.functional.softsign(param.grad / total * 100)
    total = sum(param.grad.abs().sum() for param in params)
    for param in params:
        param.grad *= 2 / total


CLIPS = {
    **{
        f"norm {p}": (dist.ClipNorm(0.2, p), lambda params, p=p: clip_grad_norm_(params, 0.2, p))
        for p in (0.5, 1, 2, 3.5, math.inf)
    },
    "norm, not reached": (dist.ClipNorm(1e3), lambda params: clip_grad_norm_(params, 1e3)),
    "norm, only measured": (dist.ClipNorm(math.inf), lambda p: clip_grad_norm_(p, math.inf)),
    "value": (dist.ClipValue(0.05), lambda params: clip_grad_value_(params, 0.05)),
    "adaptive": (dist.ClipAdaptive(0.2), lambda params: clip_adaptively(params, 0.2, 1e-3)),
    "a user's": (SoftSign(), soft_sign),
}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", CLIPS)
def test_a_clip_acts_once_on_the_unscaled_whole(name):
    clip, reference = CLIPS[name]
    twins = Twins(clip=clip, loss_scale="dynamic", backward_passes_per_step=2)
    for _ in range(3):
        twins.zero_grad()
        twins.weighted_backward(lambda rank: [3, 1 + rank])
        norm = reference(list(twins.reference.parameters()))
        twins.step()
        if name.startswith("norm"):
            torch.testing.assert_close(twins.optimizer.grad_norm, norm, rtol=1e-10, atol=0)
        elif name != "a user's":
            assert twins.optimizer.grad_norm is None
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("in_closure", [False, True])
def test_a_clip_after_plain_backward(in_closure):
    twins = Twins(clip=dist.ClipNorm(0.2))
    for _ in range(2):
        twins.zero_grad()
        if in_closure:
            twins.optimizer.step(twins.backward)
        else:
            twins.backward()
            twins.optimizer.step()
        clip_grad_norm_(twins.reference.parameters(), 0.2)
        twins.plain.step()
    twins.check()


@pytest.mark.ranks(2)
def test_adaptive_clipping_finds_the_units_of_every_layout():
    torch.manual_seed(0)
    layers = [nn.Embedding(5, 3), nn.Conv1d(2, 3, 2), nn.Conv2d(2, 3, 2), nn.Conv3d(2, 1, 2)]
    layers[2].to(memory_format=torch.channels_last)
    loose = nn.ParameterList([torch.tensor(0.5), torch.zeros(4, 2), torch.zeros(0, 2)])
    twins = Twins(nn.ModuleList([*layers, loose]).double(), clip=dist.ClipAdaptive(1.5, eps=0.1))
    for _ in range(2):
        twins.zero_grad()
        twins.backward(lambda m, rank: sum((p * (1 + rank)).sin().sum() for p in m.parameters()))
        clip_adaptively(twins.reference.parameters(), 1.5, 0.1)
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [2.0**13, 2.0**-20])
def test_norms_neither_overflow_nor_vanish(dtype, size):
    param = nn.Parameter(torch.zeros(100, 100, dtype=dtype))
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param]), clip=dist.ClipNorm(50))
    param.backward(torch.full_like(param, size))
    optimizer.step()
    assert optimizer.grad_norm == 100 * size and optimizer.grad_norm.dtype is torch.float32
    torch.testing.assert_close(param.grad, torch.full_like(param, min(size, 0.5)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clip", [dist.ClipNorm(1), dist.ClipNorm(1, 3), dist.ClipAdaptive()])
def test_thread_counts_do_not_set_ranks_apart(clip):
    torch.manual_seed(0)
    shapes = [(300_000,), (1, 200_000), (2, 100_000)]
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(params, lr=1), clip=clip)
    torch.set_num_threads(1 + 2 * dist.rank())
    try:
        sum(param.sin().sum() for param in params).backward()
        optimizer.step()
    finally:
        torch.set_num_threads(1)
    assert_same_on_all_ranks([param.grad for param in params])


@pytest.mark.ranks(1, 2)
def test_sparse_complex_and_missing_gradients():
    torch.manual_seed(0)
    loose = nn.ParameterList([torch.randn(3, dtype=torch.complex128), torch.ones(2).double()])
    model = nn.ModuleList([nn.Embedding(6, 2, sparse=True, dtype=torch.float64), loose])
    twins = Twins(model, torch.optim.SGD, clip=dist.ClipNorm(0.1), sparse_as_dense=True)
    twins.reference[0].sparse = False
    twins.optimizer.step()
    assert twins.optimizer.grad_norm == 0

    def loss_of(model, rank):
        return model[0](torch.tensor([rank, 4, 4])).sin().sum() + model[1][0].abs().sum()

    twins.backward(loss_of)
    norm = clip_grad_norm_(twins.reference.parameters(), 0.1)
    twins.step()
    torch.testing.assert_close(twins.optimizer.grad_norm, norm)
    assert model[0].weight.grad.is_sparse
    twins.check()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("size", "norm_type"), [(1e-6, 100), (1e6, 100), (1e200, 2)])
def test_powers_beyond_float64(size, norm_type):
    params = [nn.Parameter(torch.zeros(4, dtype=torch.float64)) for _ in range(2)]
    clip = dist.ClipNorm(1, norm_type)
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(params), clip=clip)
    (sum(params).sum() * size).backward()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(size * 8 ** (1 / norm_type), rel=1e-12)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
@pytest.mark.parametrize("in_closure", [False, True])
def test_a_fused_optimizer_clips_in_its_own_pass(name, in_closure):
    """Rank 1 has a hook, which must see clipped gradients, and yet the ranks keep equal bits."""
    twins = Twins(
        mlp(dtype=torch.float32),
        lambda params: getattr(torch.optim, name)(params, lr=0.1, weight_decay=0.1, fused=True),
        clip=dist.ClipNorm(0.2),
    )
    seen = []
    if dist.rank() == 1:
        twins.optimizer.register_step_pre_hook(lambda *_: seen.append(norm_of(twins.model)))
    for _ in range(3):
        twins.zero_grad()
        if not in_closure:
            twins.backward()
        twins.optimizer.step(twins.backward if in_closure else None)
        clip_grad_norm_(twins.reference.parameters(), 0.2)
        twins.plain.step()
        assert norm_of(twins.model) == pytest.approx(0.2, rel=1e-5)
    assert in_closure or seen == pytest.approx([0.2] * 3 * dist.rank(), rel=1e-5)
    twins.check()


def norm_of(model):
    return nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
