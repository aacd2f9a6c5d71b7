import copy
import io
import pickle

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp


def overflow(twins, rank=0, value=torch.inf):
    factor = value if dist.rank() == rank else 1.0
    twins.optimizer.backward(twins.loss(twins.model, dist.rank()) * factor, weight=3)


def good_step(twins):
    twins.zero_grad()
    twins.weighted_backward(lambda rank: [2 + rank])
    twins.step()


@pytest.mark.ranks
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_pass_of_one_rank_skips_everywhere(fused):
    twins = Twins(
        make=lambda params: torch.optim.AdamW(params, lr=0.01, fused=fused),
        backward_passes_per_step=2,
        loss_scale=dist.LossScale(1024, growth_interval=2),
    )
    history = []
    for poison in (None, torch.inf, None, None, torch.nan, -torch.inf, None):
        if poison is None:
            good_step(twins)
        else:
            twins.optimizer.zero_grad()
            overflow(twins, dist.size() - 1, poison)
            twins.optimizer.backward(twins.loss(twins.model, dist.rank()))
            twins.optimizer.step()
        history.append((twins.optimizer.stepped, twins.optimizer.loss_scale))
        twins.check()
    stepped, scales = zip(*history, strict=True)
    assert stepped == (True, False, True, True, False, False, True)
    assert scales == (1024, 512, 512, 1024, 512, 256, 256)
    assert twins.optimizer.state[twins.model[0].bias]["step"] == 4


@pytest.mark.ranks(1, 2)
def test_a_closure_that_overflows_skips_the_step():
    twins = Twins(loss_scale="dynamic")
    assert twins.optimizer.step(lambda: overflow(twins) or 3.0) == 3.0
    assert (twins.optimizer.stepped, twins.optimizer.loss_scale) == (False, 2**14)
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("loss_scale", "skips", "text"),
    [(dist.LossScale(8, minimum=1.5), 3, "minimum loss scale, 1.5"), (64, 99, "fixed loss scale")],
)
def test_a_loss_that_stays_nan_is_an_error(loss_scale, skips, text):
    twins = Twins(loss_scale=loss_scale)
    for _ in range(skips):
        overflow(twins, 1, torch.nan)
        twins.optimizer.step()
    overflow(twins, 1, torch.nan)
    with pytest.raises(dist.DistoptError, match=text):
        twins.optimizer.step()
    good_step(twins)
    twins.check()


@pytest.mark.ranks(1, 2)
def test_huge_but_finite_gradients_are_no_overflow():
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        param = nn.Parameter(torch.zeros(100, dtype=dtype))
        optimizer = dist.DistributedOptimizer(torch.optim.SGD([param]), loss_scale=1)
        optimizer.backward((param * (torch.finfo(dtype).max / 4)).sum())
        optimizer.step()
        assert optimizer.stepped


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_equals_grad_scaler(dtype):
    """Every rank has the same batch, so that all round as the one process does."""
    twins = Twins(mlp(dtype=torch.float32), loss_scale=dist.LossScale(2.0**20, growth_interval=3))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=3)
    applied = []
    for step in range(12):
        twins.zero_grad()
        inputs = batch(step, dtype=torch.float32)
        with torch.autocast("cpu", dtype):
            losses = [mean_loss(model, inputs) for model in (twins.model, twins.reference)]
        twins.optimizer.backward(losses[0], weight=4096)
        twins.optimizer.step()
        scaler.scale(losses[1]).backward()
        scaler.step(twins.plain)
        scaler.update()
        assert twins.optimizer.loss_scale == scaler.get_scale()
        applied.append(twins.optimizer.stepped)
    assert any(applied) and all(applied) == (dtype is torch.bfloat16)
    twins.check()


@pytest.mark.ranks(1, 2)
def test_the_scale_keeps_small_gradients_from_vanishing():
    def gradient(loss_scale):
        layer = nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(layer.parameters())
        dist.DistributedOptimizer(optimizer, loss_scale=loss_scale)
        with torch.autocast("cpu", torch.float16):
            loss = layer(torch.ones(1)).float().sum() * 2.0**-28
        optimizer.backward(loss)
        optimizer.synchronize()
        return layer.weight.grad.item()

    assert (gradient(None), gradient("dynamic")) == (0, 2.0**-28)


@pytest.mark.ranks(1, 2)
def test_large_and_uneven_weights_do_not_overflow_float16():
    param = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param]), backward_passes_per_step=2)
    optimizer.backward((param * 100).sum(), weight=1)
    optimizer.backward((param * 100).sum(), weight=10**6 if dist.rank() == 0 else 3)
    optimizer.synchronize()
    torch.testing.assert_close(param.grad, torch.full_like(param, 100))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["state_dict", "pickle", "rank 0 alone"])
def test_the_scale_is_saved(way):
    policy = dist.LossScale(64, growth_interval=3)
    twins = Twins(loss_scale=policy)
    overflow(twins)
    twins.optimizer.step()
    good_step(twins)
    good_step(twins)
    saved = twins.optimizer.state_dict()["distopt_loss_scale"]
    if way == "pickle":
        twins.model, twins.optimizer = pickle.loads(pickle.dumps((twins.model, twins.optimizer)))
    else:
        file = io.BytesIO()
        torch.save(twins.optimizer.state_dict(), file)
        twins.optimizer = torch.optim.SGD(twins.model.parameters())
        dist.DistributedOptimizer(twins.optimizer, loss_scale=policy)
        if way == "state_dict" or dist.rank() == 0:
            twins.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        if way == "rank 0 alone":
            dist.broadcast_optimizer_state(twins.optimizer, 0)
    assert twins.optimizer.loss_scale == 32
    assert twins.optimizer.state_dict()["distopt_loss_scale"] == saved
    good_step(twins)
    assert twins.optimizer.loss_scale == 64
    twins.check()


@pytest.mark.ranks(1)
def test_format_1_loads_and_other_formats_are_refused():
    twins = Twins(loss_scale="dynamic")
    good_step(twins)
    state = copy.deepcopy(twins.optimizer.state_dict())
    twins.plain.load_state_dict(state)
    twins.optimizer.load_state_dict(twins.plain.state_dict())
    entry = {"format": 1, "dynamic": True, "scale": 4.0, "streak": 1999, "unit": 2.0}
    state["param_groups"][0]["lr"] = 5.0
    for change, error in [({"format": 2}, dist.DistoptError), ({"scale": -1}, ValueError)]:
        with pytest.raises(error, match="Nothing was loaded"):
            twins.optimizer.load_state_dict({**state, "distopt_loss_scale": entry | change})
    assert (twins.optimizer.param_groups[0]["lr"], twins.optimizer.loss_scale) == (0.1, 2**15)

    twins.optimizer.load_state_dict({**state, "distopt_loss_scale": entry})
    assert twins.optimizer.state_dict()["distopt_loss_scale"] == entry
    good_step(twins)
    assert twins.optimizer.loss_scale == 8
    fixed = Twins(loss_scale=128).optimizer
    fixed.load_state_dict({**state, "distopt_loss_scale": entry})
    assert fixed.loss_scale == 128


@pytest.mark.ranks(2)
def test_plain_backward_is_refused_with_a_loss_scale():
    twins = Twins(loss_scale="dynamic")
    twins.backward()
    with pytest.raises(dist.DistoptError, match=r"optimizer\.backward\(loss\)"):
        twins.optimizer.step()
    twins.check()


@pytest.mark.ranks(2)
def test_an_optimizer_fed_by_another_skips_an_overflow_too():
    model = mlp()
    first = dist.DistributedOptimizer(torch.optim.SGD(model[0].parameters()), loss_scale="dynamic")
    second = dist.DistributedOptimizer(torch.optim.SGD(model[2].parameters()))
    first.backward(mean_loss(model, batch(0)) * (torch.inf if dist.rank() else 1))
    first.step()
    second.step()
    assert not first.stepped and not second.stepped
    torch.testing.assert_close(model.state_dict(), mlp().state_dict())
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("sizes", "skips"), [((0.1, 4), 2), ((4, 4), 2)])
def test_the_scale_falls_once_whichever_optimizer_overflows(order, sizes, skips):
    params = [nn.Parameter(torch.ones(2).half()) for _ in range(2)]
    first = dist.DistributedOptimizer(torch.optim.SGD(params[:1]), loss_scale="dynamic")
    second = dist.DistributedOptimizer(torch.optim.SGD(params[1:]))
    for step in range(4):
        first.backward(sum(size * p.float().sum() for size, p in zip(sizes, params, strict=True)))
        for optimizer in (first, second)[::order]:
            optimizer.step()
        assert second.stepped == (step >= skips)
    assert first.loss_scale == 2**13


@pytest.mark.ranks(2)
def test_a_light_update_after_heavy_ones_does_not_underflow():
    param = nn.Parameter(torch.ones(4).half())
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param]))
    for weight in (8192, 2):
        optimizer.backward(param.float().sum() * 2.0**-13, weight)
        optimizer.step()
        assert param.grad.tolist() == [2.0**-13] * 4


@pytest.mark.ranks(2)
def test_an_overflow_that_a_weight_causes_is_never_applied():
    param = nn.Parameter(torch.ones(4).half())
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param], lr=0.125))
    optimizer.backward(dist.allreduce(param).float().sum() * 4, weight=32768)
    with pytest.raises(dist.DistoptError, match="loss_scale='dynamic'"):
        optimizer.step()
    optimizer.backward(dist.allreduce(param).float().sum() * 4, weight=32768)
    optimizer.step()
    assert param.tolist() == [0.5] * 4
