"""Saving and resuming FusedAdamSWA."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from distopt.torch.fused import AdamMathType, FusedAdamSWA
from fused_support import FORMS, Run, everything, give_gradients, running_as
from kernel_support import FLOATS, assert_identical

KEY = "fused_adam_swa"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "interpreter"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("saved_after", [0, 3])
def test_a_resumed_run_is_bit_identical(form, dtype, saved_after):
    dtypes = (dtype, torch.bfloat16, torch.float32)
    options = {"adam_math_mode": AdamMathType.ApexAdamW, "weight_decay": 0.1, "eps": 1e-3}
    with running_as(form) as device:
        run = Run(dtypes, device=device, **options)
        for number in range(saved_after):
            run.step(number, absent=[1, 3 * (number % 2)])
        resumed = Run(dtypes, device=device, seed=1, decay=0.1, lr=5, bias_correction=False)
        resumed.step(9).optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
        assert_identical(everything(resumed.optimizer), everything(run.optimizer))
        for each in (run, resumed):
            each.steps(range(5, 8))
    assert_identical(everything(resumed.optimizer), everything(run.optimizer))


def test_a_loaded_state_is_not_shared_and_its_own_can_be_loaded():
    run, other = Run().step(0), Run(seed=1)
    other.optimizer.load_state_dict(run.optimizer.state_dict())
    other.step(1)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_identical(everything(run.optimizer), everything(Run().step(0).optimizer))


def test_resuming_in_another_precision_and_layout():
    run = Run().steps(range(2))
    masters = [each.t().contiguous().t().zero_() for each in Run().masters]
    computes, averages = [each.half() for each in masters], [each.double() for each in masters]
    optimizer = FusedAdamSWA(masters, computes, averages, 0.5)
    optimizer.load_state_dict(run.optimizer.state_dict())
    assert_identical(computes, [each.half() for each in run.masters])
    assert optimizer.state[masters[0]]["exp_avg"].stride() == masters[0].stride() == (1, 7)
    give_gradients(computes, 2)
    optimizer.step()
    assert_identical(masters, run.step(2).masters)


def test_the_saved_file_of_version_1_loads():
    """It holds two ApexAdamW steps, at a rate of 0.1, on a gradient of (1, -2)."""
    run = Run(shapes=[(2,)])
    run.optimizer.load_state_dict(torch.load(Path(__file__).parent / "data/fused_adam_swa_1.pt"))
    assert run.optimizer.state_dict()[KEY]["version"] == 1
    run.computes[0].grad = torch.tensor([1.0, -2]).bfloat16()
    run.optimizer.step()
    # From (1, 1), each step gives 0.95 p -+ 0.1, and the average keeps half of itself.
    torch.testing.assert_close(run.masters[0], torch.tensor([0.572125, 1.142625]))
    torch.testing.assert_close(run.averages[0], torch.tensor([0.6754375, 1.1081875]))
    assert run.optimizer.state[run.masters[0]]["step"] == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s[KEY].update(version=2), "format version 2"),
        (lambda s: s[KEY].pop("version"), "format version None"),
        (lambda s: s.pop(KEY), f"lacks '{KEY}'"),
        (lambda s: s[KEY].pop("swa_params"), "lacks 'swa_params'"),
        (lambda s: s[KEY]["params"].pop(), "3 tensors, not 4"),
        (lambda s: s[KEY]["swa_params"].reverse(), r"swa_params\[0\] has shape \(1100,\)"),
        (lambda s: s[KEY].update(swa_params=[None] * 4), "Only this optimizer has swa_params"),
        (lambda s: s["state"][3].update(exp_avg=torch.ones(1)), r"exp_avg of params\[3\]"),
        (lambda s: s["state"][3].pop("exp_avg_sq"), "lacks 'exp_avg_sq'"),
        (lambda s: s["state"][3].update(step=-1), "not a count"),
        (lambda s: s["param_groups"][0]["params"].pop(), r"groups of \[3\]"),
        (lambda s: s["param_groups"][0].update(adam_math_mode=7), "adam_math_mode"),
        (lambda s: s["param_groups"][0].pop("n_averaged"), "lacks 'n_averaged'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_nothing_changed(spoil, message):
    saved = Run(seed=1, lr=3).steps(range(2)).optimizer.state_dict()
    spoil(saved)
    optimizer = Run().step(0).optimizer
    before = everything(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(everything(optimizer), before)


def test_state_passes_to_torchs_adam_and_back():
    dtypes = [torch.float64] * 3
    run, expected = Run(dtypes).steps(range(2)), Run(dtypes).steps(range(4))
    adam = torch.optim.Adam(run.masters)
    adam.load_state_dict(through_a_file(run.optimizer.state_dict()))
    give_gradients(run.masters, 2)
    adam.step()
    run.optimizer.load_state_dict(through_a_file(adam.state_dict()))
    torch.testing.assert_close(run.step(3).masters, expected.masters, rtol=1e-13, atol=1e-13)
    assert_identical(run.averages, run.masters)
    with pytest.raises(ValueError, match="Adam or AdamW"):
        run.optimizer.load_state_dict(torch.optim.Adamax(run.masters).state_dict())


def test_the_scripts_hooks_see_the_whole_state():
    run, other, seen = Run().step(0), Run(seed=1), []
    run.optimizer.register_state_dict_post_hook(lambda _, saved: {"inner": dict(saved)})
    other.optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    other.optimizer.register_load_state_dict_post_hook(lambda o: seen.append(everything(o)))
    other.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_identical(seen, [everything(run.optimizer)])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_carries_on_by_itself(duplicate):
    run = Run(set_grad_none=False).step(0)
    computes, optimizer = duplicate((run.computes, run.optimizer))
    give_gradients(computes, 1)
    optimizer.step()
    assert not optimizer.set_grad_none
    assert_identical(everything(optimizer), everything(run.step(1).optimizer))
