"""The framework-free rules for clipping and loss scaling."""

import math

import numpy as np
import pytest

import distopt
from distopt.training.loss_scale import check_loss_scale


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda value: distopt.ClipNorm(value), "max_norm"),
        (lambda value: distopt.ClipNorm(1, value), "norm_type"),
        (lambda value: distopt.ClipValue(value), "limit"),
        (lambda value: distopt.ClipAdaptive(value), "factor"),
        (lambda value: distopt.ClipAdaptive(eps=value), "eps"),
        (lambda value: distopt.LossScale(value), "initial"),
        (lambda value: distopt.LossScale(growth_interval=value), "growth_interval"),
        (lambda value: distopt.LossScale(minimum=value), "minimum"),
    ],
)
@pytest.mark.parametrize("value", [-1, math.nan, "1", None])
def test_a_wrong_setting_is_named(make, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        make(value)


def test_a_scale_cannot_start_below_its_minimum():
    with pytest.raises(ValueError, match=r"initial \(1.0\) must be at least minimum \(2.0\)"):
        distopt.LossScale(1, minimum=2)


def test_a_clip_must_override_apply():
    with pytest.raises(TypeError, match="apply"):
        type("Empty", (distopt.Clip,), {})()


def test_the_scale_stays_finite_in_float32():
    policy = check_loss_scale(distopt.LossScale(growth_interval=1))
    scale, streak = np.float32(2**15), 0
    for _ in range(200):
        scale, streak = policy.advance(scale, streak, True, np.where)
    assert scale == 2.0**126
