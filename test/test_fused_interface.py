"""FusedAdamSWA as an optimizer: its arguments, methods and refusals."""

import copy
import warnings

import pytest
import torch

import manual
from distopt.torch.fused import AdamMathType, FusedAdamSWA
from fused_support import FORMS, Run, everything, give_gradients, running_as
from kernel_support import assert_identical


def test_the_example_in_the_docs_learns():
    names = manual.run("".join(manual.recipes("fused-adam-swa")))
    with torch.no_grad():
        error = names["averaged_model"](names["x"]) - names["y"]
    assert error.square().mean() < 0.01 * names["y"].var()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr must be at least 0"),
        ({"lr": "fast"}, TypeError, "lr must be a number"),
        ({"lr": torch.ones(2)}, ValueError, "lr must be one real number"),
        ({"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
        ({"betas": 0.9}, TypeError, "two numbers"),
        ({"eps": torch.nan}, ValueError, "eps"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay"),
        ({"decay": 1.5}, ValueError, "swa_decay_rate must be from 0 to 1"),
        ({"adam_math_mode": "AdamW"}, ValueError, "AdamMathType.ApexAdamW"),
        ({"amsgrad": True}, ValueError, "amsgrad"),
        ({"capturable": True}, ValueError, "capturable"),
        ({"master_weights": True}, ValueError, "master_weights"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        Run(**options)


@pytest.mark.parametrize(
    ("column", "spoil", "error", "message"),
    [
        (1, lambda ts, _: ts[:3], ValueError, r"4 tensors but .* 3, so params\[3\], .*\(1100,\)"),
        (2, lambda ts, _: [*ts, ts[0]], ValueError, r"swa_params\[4\], of shape \(7, 5\)"),
        (1, lambda ts, _: [ts[0].T, *ts[1:]], ValueError, r"e_params\[0\] .*\(5, 7\).*\(7, 5\)"),
        (2, lambda ts, _: [*ts[:3], ts[3].int()], TypeError, r"swa_params\[3\] is torch.int32"),
        (0, lambda ts, _: [*ts[:3], ts[3].cfloat()], TypeError, r"^params\[3\] is torch.complex"),
        (1, lambda ts, _: [*ts[:3], None], TypeError, r"compute_params\[3\] must be a torch"),
        (1, lambda ts, _: [*ts[:3], ts[3].to("meta")], ValueError, "no values yet"),
        (2, lambda ts, _: [*ts[:3], ts[1].expand(1100)], ValueError, "expanded"),
        (2, lambda _, masters: masters, ValueError, r"params\[\d\] and swa_params\[\d\] share"),
        (2, lambda ts, _: [ts[0], ts[3][9], *ts[2:]], ValueError, "share memory"),
        (1, lambda ts, _: set(ts), TypeError, "fixed order"),
        (1, lambda ts, _: torch.nn.Linear(1, 1), TypeError, "not Linear"),
        (0, lambda ts, _: iter(()), ValueError, "params is empty"),
    ],
)
def test_lists_that_do_not_fit_are_refused(column, spoil, error, message):
    lists = list(Run().lists())
    lists[column] = spoil(lists[column], lists[0])
    with pytest.raises(error, match=message):
        FusedAdamSWA(*lists, 0.9)


def resize_average(run):
    run.averages[3].data = run.averages[3][:5]


def widen_master(run):
    run.masters[3].data = run.masters[3].double()


def make_sparse(run):
    run.computes[3].grad = run.computes[3].grad.to_sparse()


def misplace_gradient(run):
    run.masters[3].grad, run.computes[3].grad = run.computes[3].grad.float(), None


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (resize_average, ValueError, r"swa_params\[3\] has shape \(5,\)"),
        (widen_master, TypeError, r"exp_avg of params\[3\] is torch.float32"),
        (make_sparse, TypeError, r"gradient of compute_params\[3\] is sparse"),
        (misplace_gradient, ValueError, r"params\[3\] has a gradient, but compute_params\[3\]"),
        (lambda run: run.optimizer.param_groups[0].update(lr=-1), ValueError, "lr"),
    ],
)
def test_a_refused_step_changes_nothing(form, spoil, error, message):
    with running_as(form) as device:
        run = Run(device=device).step(0, absent=[0])
        give_gradients(run.computes, 1)
        spoil(run)
        before = everything(run.optimizer)
        with pytest.raises(error, match=message):
            run.optimizer.step()
    assert_identical(everything(run.optimizer), before)


@pytest.mark.parametrize("scale", [torch.ones(2), "1", 1j])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises((TypeError, ValueError), match="grad_clip_scale"):
        Run().step(0, grad_clip_scale=scale)


def test_stale_master_weights_are_warned_of():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Run().step(0)
    run = Run()
    run.computes[0].detach().zero_()
    with pytest.warns(UserWarning, match="compute_params differ from params"):
        run.step(0)


@pytest.mark.parametrize(
    ("default", "arguments", "dropped"),
    [(True, (), True), (False, (), False), (True, (False,), False), (False, (True,), True)],
)
def test_zero_grad_clears_the_gradients_that_a_step_reads(default, arguments, dropped):
    run = Run(set_grad_none=default).step(0, absent=[1])
    run.optimizer.zero_grad(*arguments)
    assert [each.grad is None for each in run.computes] == [dropped, True, dropped, dropped]
    assert not any(each.grad.any() for each in run.computes if each.grad is not None)


def test_a_closure_supplies_the_gradient_and_the_loss():
    run, twin = Run(shapes=[(4,)]), Run(shapes=[(4,)])

    def closure():
        loss = run.computes[0].sum()
        loss.backward()
        return loss

    expected = twin.computes[0].sum()
    expected.backward()
    twin.optimizer.step()
    with torch.no_grad():
        assert run.optimizer.step(closure) == expected
    assert_identical(run.lists(), twin.lists())


def test_autograd_notices_a_step_between_forward_and_backward():
    run = Run()
    loss = run.computes[0].square().sum()
    run.step(0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_added_group_has_its_own_step_count_and_average():
    run, late = Run().steps(range(2)), Run(seed=1, lr=0.5, decay=0.5)
    added = Run(seed=1)
    group = dict(zip(["params", "compute_params", "swa_params"], added.lists(), strict=True))
    with pytest.raises(ValueError, match="needs the key 'compute_params'"):
        run.optimizer.add_param_group({"params": added.masters})
    with pytest.raises(ValueError, match=r"swa_params\[4\] has shape \(1100,\)"):
        run.optimizer.add_param_group(group | {"swa_params": added.averages[::-1]})
    with pytest.raises(ValueError, match="share memory"):
        run.optimizer.add_param_group(group | {"compute_params": run.computes})
    run.optimizer.add_param_group(group | {"lr": 0.5, "swa_decay_rate": 0.5})
    for number in (2, 3):
        give_gradients(added.computes, number)
        run.step(number)
        late.step(number)
    assert_identical(added.lists(), late.lists())
    assert_identical(run.lists(), Run().steps(range(4)).lists())
    holders = run.optimizer._compute_params()
    assert list(map(id, holders)) == list(map(id, run.computes + added.computes))


def test_named_parameters_generators_and_tensor_rates():
    run = Run()
    named = (((str(i), t) for i, t in enumerate(tensors)) for tensors in run.lists())
    run.optimizer = FusedAdamSWA(*named, 0.9, lr=torch.tensor(0.25))
    assert run.optimizer.param_groups[0]["param_names"] == ["0", "1", "2", "3"]
    assert_identical(run.steps(range(2)).lists(), Run(lr=0.25).steps(range(2)).lists())


def test_the_decay_rate_can_change_and_the_average_can_restart():
    run = Run().step(0)
    run.optimizer.swa_decay_rate = 0.5
    assert run.optimizer.swa_decay_rate == 0.5
    assert_identical(run.step(1).averages, Run(decay=0.5).steps(range(2)).averages)
    run.optimizer.param_groups[0]["n_averaged"] = 0
    assert_identical(run.step(2).averages, run.masters)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("owns", ["masters", "computes", "neither"])
def test_from_optim_carries_on(kind, owns):
    def torch_optimizer(params):
        # Identity finds the parameters where the optimizer holds them; otherwise order must.
        groups = [{"params": params[:2], "lr": 0.1}, {"params": params[2:], "betas": (0.5, 0.6)}]
        optimizer = kind(groups if owns == "neither" else groups[::-1], 0.01, weight_decay=0.3)
        for number in range(3):
            give_gradients(params, number, absent=[1] if number else [0])
            optimizer.step()
        return optimizer

    run, expected = Run([torch.float64] * 3), Run([torch.float64] * 3).masters
    trained = getattr(run, owns) if owns != "neither" else copy.deepcopy(run.masters)
    adam, reference = torch_optimizer(trained), torch_optimizer(expected)
    with torch.no_grad():
        torch._foreach_copy_(run.masters + run.computes, trained * 2)
    before = copy.deepcopy(adam.state_dict())

    run.optimizer = FusedAdamSWA.from_optim(adam, *run.lists(), 0.9)
    mode = AdamMathType.ApexAdamW if kind is torch.optim.AdamW else AdamMathType.PyTorchAdam
    assert [group["adam_math_mode"] for group in run.optimizer.param_groups] == [mode] * 2
    assert [run.optimizer.state[master]["step"] for master in run.masters] == [2, 1, 3, 3]
    assert_identical(run.step(3).averages, run.masters)
    run.step(4)
    for number in (3, 4):
        give_gradients(expected, number)
        reference.step()
    torch.testing.assert_close(run.masters, expected, rtol=1e-13, atol=1e-13)
    assert_identical(adam.state_dict()["state"], before["state"])


def test_from_optim_before_any_step_and_with_a_scheduler():
    run = Run()
    adam = torch.optim.Adam(run.masters, 0.04, weight_decay=0.1, decoupled_weight_decay=True)
    torch.optim.lr_scheduler.ConstantLR(adam, 0.25)
    run.optimizer = FusedAdamSWA.from_optim(adam, *run.lists(), 0.9)
    assert run.optimizer.param_groups[0]["initial_lr"] == 0.04
    expected = Run(weight_decay=0.1, adam_math_mode=AdamMathType.ApexAdamW)
    assert_identical(run.step(0).lists(), expected.step(0).lists())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda ps: torch.optim.SGD(ps), TypeError, "not SGD"),
        (lambda ps: torch.optim.Adam(ps, amsgrad=True), ValueError, "amsgrad"),
        (lambda ps: torch.optim.Adam([{"params": ps, "maximize": True}]), ValueError, "maximize"),
        (lambda ps: torch.optim.Adam(ps[:3]), ValueError, "3 parameters, but fp32_params has 4"),
        (lambda ps: torch.optim.Adam(copy.deepcopy(ps[::-1])), ValueError, r"fp32_params\[0\] has"),
    ],
)
def test_from_optim_refuses_what_it_cannot_continue(make, error, message):
    run = Run()
    with pytest.raises(error, match=message):
        FusedAdamSWA.from_optim(make(run.masters), *run.lists(), 0.9)
