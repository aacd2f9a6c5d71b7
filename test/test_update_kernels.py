"""The core's Adam and SGD, against torch's optimizers."""

import itertools
import math

import pytest
import torch

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.world.group import Group
from distopt.world.settings import read_settings
from kernel_support import FLOATS, assert_identical, each_way

ADAM_STATE = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"]


def sgd_update(settings, param, gradient, *copy_average_and_state):
    """Only a sharded step has this kernel, so this is that of one rank."""
    request = _core.Request(ALLREDUCE, [gradient], None, "")
    _core.shard_update(request, [(settings, param, *copy_average_and_state)], 0, 1, False)
    engine = Group.alone(read_settings()).engine
    engine.run(request)
    engine.leave()
    engine.wait_until_closed()


def adam_settings(step=1, decoupled=False, **options):
    kind = _core.AdamMath.TorchAdamW if decoupled else _core.AdamMath.TorchAdam
    usual = {"math": kind, "lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3}
    return _core.AdamSettings(step=step, **usual | options)


def follow_torch(dtype, make_optimizer, names, update):
    """Takes each step beside torch in float64, from the same stored values."""
    torch.manual_seed(0)
    param = torch.randn(203).to(dtype)
    state = [torch.zeros_like(param) for _ in names]
    exact = param.double().clone()
    optimizer = make_optimizer([exact])
    # Half a unit in the last place for the one rounding, and a few for the arithmetic before it.
    arithmetic = 8 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    tolerance = {"rtol": torch.finfo(dtype).eps / 2 + arithmetic, "atol": arithmetic}
    for step in range(1, 9):
        gradient = torch.randn(203).to(dtype)
        exact.grad = gradient.double() * 0.25
        optimizer.step()
        update(step, param, gradient, state)
        expected = [exact, *(optimizer.state[exact][name] for name in names)]
        for ours, theirs in zip([param, *state], expected, strict=True):
            torch.testing.assert_close(ours.double(), theirs, **tolerance)
            theirs.copy_(ours)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "maximize": True}], ids=str)
def test_adam_follows_torch(dtype, decoupled, amsgrad, options):
    def make_optimizer(params):
        kind = torch.optim.AdamW if decoupled else torch.optim.Adam
        return kind(
            params, 0.01, (0.9, 0.99), 1e-3, amsgrad=amsgrad, **{"weight_decay": 0} | options
        )

    def update(step, param, gradient, state):
        settings = [adam_settings(step, decoupled, gradient_scale=0.25, **options)]
        _core.adam_update(
            [param], [gradient], state[:1], state[1:2], settings, max_exp_avg_sqs=state[2:] or None
        )

    follow_torch(dtype, make_optimizer, ADAM_STATE[: 2 + amsgrad], update)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "maximize": True},
        {"momentum": 0.9},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True},
    ],
    ids=str,
)
def test_sgd_follows_torch(dtype, options):
    def update(step, param, gradient, state):
        if state and step == 1:
            state[0].fill_(math.nan)
        settings = _core.SgdSettings(lr=0.1, first_step=step == 1, gradient_scale=0.25, **options)
        sgd_update(settings, param, gradient, None, None, *state)

    names = ["momentum_buffer"] if "momentum" in options else []
    follow_torch(dtype, lambda params: torch.optim.SGD(params, 0.1, **options), names, update)


def run_adam(kind, columns, threads):
    settings = [adam_settings(3, math=kind, weight_decay=0.1, average_weight=0.1)] * len(columns[0])
    optional = dict(zip(["max_exp_avg_sqs", "copies", "averages"], columns[4:], strict=True))
    _core.adam_update(*columns[:4], settings, **optional, threads=threads)


def run_sgd(_, columns, threads):
    settings = _core.SgdSettings(lr=0.1, momentum=0.9, nesterov=True, average_weight=0.1)
    for param, gradient, _, _, momentum, copy, average in zip(*columns, strict=True):
        sgd_update(settings, param, gradient, copy, average, momentum)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", [*_core.AdamMath, "sgd"], ids=str)
def test_bits_depend_on_no_cut_thread_or_instruction_set(dtype, kind):
    torch.manual_seed(0)
    run, other = run_sgd if kind == "sgd" else run_adam, FLOATS[FLOATS.index(dtype) - 1]
    dtypes = [dtype, other, dtype, dtype, dtype, other, other]
    start = [torch.rand(70_001).to(each) for each in dtypes]

    def compute(threads, cuts=()):
        tensors = [tensor.clone() for tensor in start]
        run(kind, [list(tensor.tensor_split(cuts)) for tensor in tensors], threads)
        return tensors

    cut = compute(2, (1, 1, 64, 127, 4099, 69_999))
    assert not torch.equal(cut[0], start[0])
    assert_identical(cut[1], start[1])
    for result in each_way(compute):
        assert all(map(torch.equal, result, cut))


@pytest.mark.parametrize("half", FLOATS[:2], ids=str)
@pytest.mark.parametrize("kind", _core.AdamMath, ids=str)
@pytest.mark.parametrize(("decay", "weight"), [(0, 0.1), (0.1, 0.1), (0.1, 1), (0.1, None)])
def test_the_mixed_precision_shortcut_gives_the_same_bits(half, kind, decay, weight):
    """The baseline instruction set has no shortcut."""
    options = {"weight_decay": decay, "average_weight": weight or 1, "maximize": not decay}
    settings = [adam_settings(3, math=kind, gradient_scale=0.3, **options)]

    def compute(_):
        torch.manual_seed(0)
        values, (gradient, copy) = torch.rand(4, 333), torch.randn(2, 333).to(half)
        gradient[5], gradient[6], values[3, 7] = math.nan, math.inf, math.nan
        params, firsts, seconds, averages = ([each] for each in values)
        optional = {"copies": [copy], "averages": averages if weight else None}
        _core.adam_update(params, [gradient], firsts, seconds, settings, **optional)
        return values, copy

    [baseline, *others] = each_way(compute)
    assert_identical(others, [baseline] * len(others))


def test_threads_flush_subnormals_when_the_caller_does():
    def second_moment(threads):
        param, first, second = torch.zeros(3, 1 << 20)
        gradient = torch.full_like(param, 1e-20)
        _core.adam_update(
            [param], [gradient], [first], [second], [adam_settings()], threads=threads
        )
        return second

    assert second_moment(2).all()
    torch.set_flush_denormal(True)
    try:
        flushed = second_moment(2)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()


@pytest.mark.parametrize(("dtype", "other"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_copy_and_first_average_are_the_stored_parameter_rounded(dtype, other):
    torch.manual_seed(0)
    param = (torch.randn(500, dtype=torch.float64) * torch.logspace(-9, 6, 500)).to(dtype)
    copy, average = torch.full((2, 500), math.nan, dtype=other)
    sgd_update(_core.SgdSettings(lr=1e-7), param, torch.randn(500), copy, average)
    assert_identical(copy, param.to(other))
    assert_identical(average, copy)


def test_amsgrad_keeps_a_nan_as_torch_does():
    param, first, second = torch.ones(3, 2)
    greatest, gradient = torch.tensor([math.nan, 5]), torch.tensor([1, math.nan])
    _core.adam_update(
        [param], [gradient], [first], [second], [adam_settings()], max_exp_avg_sqs=[greatest]
    )
    assert greatest.isnan().all()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda _: torch.ones(3, 2), ValueError, r"exp_avgs\[1\] lacks its parameter's shape"),
        (lambda _: torch.ones(3, 2).T, _core.NeedsCopy, "layout"),
        (lambda _: torch.ones(2, 3).double(), TypeError, "is float64, but must be float32"),
        (lambda _: torch.ones(2, 3).int(), TypeError, "is int32"),
        (lambda _: None, ValueError, "missing"),
        (lambda params: params[0], ValueError, "share memory"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(spoil, error, message):
    values = torch.ones(4, 2, 2, 3)
    columns = [list(column) for column in values]
    columns[2][1] = spoil(columns[0])
    with pytest.raises(error, match=message):
        _core.adam_update(*columns, [adam_settings()] * 2)
    assert (values == 1).all()


def test_without_a_gradient_only_the_average_moves():
    param, average = torch.full((70,), 3.0), torch.ones(70)
    settings = [adam_settings(weight_decay=1, average_weight=0.25)]
    _core.adam_update([param], [None], [None], [None], settings, averages=[average])
    assert (param.unique().tolist(), average.unique().tolist()) == ([3], [1.5])


def test_missing_entries_are_refused():
    param, gradient = torch.ones(2, 3)
    with pytest.raises(ValueError, match="lacks its parameter or state"):
        sgd_update(_core.SgdSettings(lr=1, momentum=0.5), param, gradient, None, None)
    for count in (0, 2):
        with pytest.raises(ValueError, match="differ in length"):
            _core.adam_update([param], [gradient], [param], [param], [adam_settings()] * count)
