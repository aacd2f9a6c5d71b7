"""FusedAdamSWA's arithmetic, in each of its forms, against torch's Adam and AveragedModel."""

import itertools

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from distopt.torch.fused import AdamMathType, FusedAdamSWA
from fused_support import FORMS, Run, everything, give_gradients, running_as
from kernel_support import FLOATS, assert_identical

PAIRS = list(itertools.product(FLOATS, FLOATS))


@pytest.fixture(params=FORMS)
def device(request):
    with running_as(request.param) as chosen:
        yield chosen


class Reference:
    """torch's optimizer and average, in float64."""

    def __init__(self, masters, mode=AdamMathType.PyTorchAdam, decay=0.9, groups=None, **options):
        self.params = torch.nn.ParameterList(m.to("cpu", torch.float64, copy=True) for m in masters)
        kind = torch.optim.AdamW if mode is AdamMathType.ApexAdamW else torch.optim.Adam
        given = groups(list(self.params)) if groups else self.params
        self.optimizer = kind(given, **{"lr": 0.01, "weight_decay": 0} | options)
        self.model = AveragedModel(self.params, multi_avg_fn=get_ema_multi_avg_fn(decay))
        self.averages = list(self.model.parameters())

    def step(self, computes, scale=1.0):
        for param, compute in zip(self.params, computes, strict=True):
            param.grad = None if compute.grad is None else compute.grad.cpu().double() * scale
        self.optimizer.step()
        self.model.update_parameters(self.params)

    def assert_matches(self, masters, computes, averages, tolerance=2e-6):
        for ours, theirs in zip(masters + averages, [*self.params, *self.averages], strict=True):
            torch.testing.assert_close(ours.cpu().double(), theirs, rtol=tolerance, atol=tolerance)
        assert_identical(computes, [m.to(c.dtype) for m, c in zip(masters, computes, strict=True)])

    @torch.no_grad()
    def assert_rounds_to(self, optimizer, masters, averages):
        """For one step from equal values. Then takes on the rounded values, for the next."""
        for master, average, param, exact_average in zip(
            masters, averages, self.params, self.averages, strict=True
        ):
            state, exact_state = optimizer.state[master], self.optimizer.state[param]
            pairs = [(master, param), (average, exact_average)]
            pairs += [(state[name], exact_state[name]) for name in ("exp_avg", "exp_avg_sq")]
            eps = torch.finfo(master.dtype).eps
            for ours, exact in pairs:
                # The average follows the rounded weight, so it inherits that error too.
                slack = eps * float(param.abs().max()) if ours is average else 0
                torch.testing.assert_close(
                    ours.cpu().double(), exact, rtol=eps / 2 + 1e-6, atol=1e-6 + slack
                )
                exact.copy_(ours)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", AdamMathType, ids=lambda mode: mode.name)
@pytest.mark.parametrize(("master", "compute"), PAIRS, ids=str)
def test_every_mode_and_dtype_pair_follows_torch(form, mode, master, compute):
    options = {"weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-2}
    with running_as(form) as device:
        run = Run((master, compute, master), [(7, 11)], device, adam_math_mode=mode, **options)
        reference = Reference(run.masters, mode, **options)
        # The interpreter is slow, and is also compared bit by bit with the CPU's kernel.
        for number in range(3 if form == "interpreter" else 40):
            scale = 1 / (1 + number % 3)
            run.step(number, grad_clip_scale=scale)
            reference.step(run.computes, scale)
            if master.itemsize == 2:
                reference.assert_rounds_to(run.optimizer, run.masters, run.averages)
    tolerance = {torch.float64: 1e-14, torch.float32: 2e-6}.get(master, 0)
    reference.assert_matches(*run.lists(), tolerance)


@pytest.mark.parametrize("mode", AdamMathType, ids=lambda mode: mode.name)
def test_a_long_run_with_the_defaults_stays_with_torch(mode):
    run = Run(shapes=[(70,)], decay=0.99, lr=1e-3, weight_decay=0.01, adam_math_mode=mode)
    reference = Reference(run.masters, mode, 0.99, lr=1e-3, weight_decay=0.01)
    for number in range(500):
        reference.step(run.step(number).computes)
    reference.assert_matches(*run.lists(), tolerance=5e-6)


@pytest.mark.parametrize("form", FORMS[2:])
@pytest.mark.parametrize(("number", "pair"), list(enumerate(PAIRS)), ids=str)
def test_triton_gives_the_bits_of_the_cpu(form, number, pair):
    dtypes = (*pair, FLOATS[(number + number // 4 + 1) % 4])
    options = {"adam_math_mode": AdamMathType(number % 3), "weight_decay": 0.1 * (number % 2)}

    def result(form):
        with running_as(form) as device:
            run = Run(dtypes, [(1030,), (0,), (3,)], device, **options)
            run.step(0, grad_clip_scale=0.3).step(1, absent=[2])
        return everything(run.optimizer)

    assert_identical(result(form), result("cpu"))


@pytest.mark.parametrize("mode", AdamMathType, ids=lambda mode: mode.name)
def test_without_bias_correction(device, mode):
    dtypes, decoupled = [torch.float64] * 3, mode is AdamMathType.ApexAdamW
    run = Run(dtypes, [(9,)], device, adam_math_mode=mode, bias_correction=False, weight_decay=0.1)
    p, m, v = run.masters[0].clone(), 0, 0
    for number in range(4):
        g = run.step(number).computes[0].grad + (0 if decoupled else 0.1 * p)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        p = p - 0.01 * (m / (v.sqrt() + 1e-8) + (0.1 * p if decoupled else 0))
    torch.testing.assert_close(run.masters[0], p, rtol=1e-13, atol=1e-13)


def test_parameters_without_gradients_rest_while_their_averages_move(device):
    run = Run(shapes=[(5,), (2, 3), (4,)], device=device, weight_decay=0.1)
    reference = Reference(run.masters, weight_decay=0.1)
    for number, absent in enumerate([(1, 2), (2,), (0, 2), (0, 1, 2), (2,)]):
        reference.step(run.step(number, absent).computes)
        reference.assert_matches(*run.lists())
    assert everything(run.optimizer)["steps"] == [3, 3, 0]
    assert run.masters[2] not in run.optimizer.state


def test_groups_and_a_scheduler_that_changes_rate_and_betas(device):
    def groups(params):
        return [{"params": params[:1], "weight_decay": 0.2}, {"params": params[1:], "eps": 0.1}]

    run = Run(device=device)
    run.optimizer = FusedAdamSWA(groups(run.masters), run.computes, groups(run.averages), 0.9)
    reference = Reference(run.masters, groups=groups)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(each.optimizer, [0.1, 0.02], total_steps=7)
        for each in (run, reference)
    ]
    for number in range(6):
        reference.step(run.step(number).computes)
        for scheduler in schedulers:
            scheduler.step()
    reference.assert_matches(*run.lists())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_tensor_scale_acts_as_its_number_and_spares_the_gradients(device, dtype):
    scale = torch.tensor([3], dtype=dtype, device=device)
    by_tensor, by_number = (
        Run(shapes=[(9,)], device=device).step(0, grad_clip_scale=each) for each in (scale, 3)
    )
    assert_identical(everything(by_tensor.optimizer), everything(by_number.optimizer))
    assert_identical(
        by_tensor.computes[0].grad, Run(shapes=[(9,)], device=device).step(0).computes[0].grad
    )


LAYOUTS = {
    "row-major": lambda t: t.contiguous(),
    "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "reversed": lambda t: t.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("stride", [0, 1], ids=["alike", "mixed"])
@pytest.mark.parametrize("first", range(len(LAYOUTS)), ids=list(LAYOUTS))
def test_any_layout(device, first, stride):
    layouts = [list(LAYOUTS.values())[(first + stride * i) % len(LAYOUTS)] for i in range(4)]
    run = Run(shapes=[(2, 3, 1, 5)], device=device)
    reference = Reference(run.masters)
    lists = [[arrange(t.detach())] for arrange, [t] in zip(layouts, run.lists(), strict=False)]
    optimizer, [compute] = FusedAdamSWA(*lists, 0.9, lr=0.01), lists[1]
    for number in range(2):
        give_gradients([compute], number)
        compute.grad = layouts[3](compute.grad)
        optimizer.step()
        reference.step([compute])
    reference.assert_matches(*lists)


@pytest.mark.parametrize(
    "make", [lambda t: t[:1].expand(6), lambda t: t._neg_view()], ids=["expanded", "negated"]
)
def test_gradients_that_are_not_what_memory_holds(device, make):
    run = Run(shapes=[(6,)], device=device)
    reference = Reference(run.masters)
    run.computes[0].grad = make(torch.arange(1.0, 7, device=device).bfloat16())
    run.optimizer.step()
    reference.step(run.computes)
    reference.assert_matches(*run.lists())


def test_mixed_dtypes_with_masters_that_are_the_models_own_memory(device):
    computes = [torch.randn(6, device=device).to(dtype).requires_grad_() for dtype in FLOATS[:3]]
    masters = [compute.detach().float() for compute in computes]
    averages = [master.clone() for master in masters]
    optimizer, reference = FusedAdamSWA(masters, computes, averages, 0.9, 0.01), Reference(masters)
    assert list(map(id, optimizer._extra_weights())) == [
        id(each) for each in (computes[0], averages[0], computes[1], *averages[1:])
    ]
    for number in range(3):
        give_gradients(computes, number)
        optimizer.step()
        reference.step(computes)
    reference.assert_matches(masters, computes, averages)


def test_without_averages_or_compute_copies(device):
    whole = Run([torch.float32] * 3, [(9,)], device).steps(range(2))
    for compute_params in (True, False):
        run = Run([torch.float32] * 3, [(9,)], device)
        holders = run.computes if compute_params else run.masters
        optimizer = FusedAdamSWA(run.masters, holders if compute_params else None, None, 0, 0.01)
        for number in range(2):
            give_gradients(holders, number)
            optimizer.step()
        assert_identical([run.masters, holders], [whole.masters] * 2)


@pytest.mark.parametrize("decay", [0, 1])
def test_the_extreme_decay_rates(device, decay):
    run = Run(shapes=[(9,)], device=device, decay=decay).step(0)
    first = run.masters[0].clone()
    assert_identical(run.step(1).averages, [first] if decay else run.masters)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_non_finite_gradient_spoils_only_its_own_element(device):
    run = Run(shapes=[(40,)], device=device)
    give_gradients(run.computes, 0)
    run.computes[0].grad[[3, 37]] = torch.tensor([torch.inf, torch.nan], device=device).bfloat16()
    run.optimizer.step()
    for [tensor] in run.lists():
        assert tensor.isnan().nonzero().flatten().tolist() == [3, 37]
