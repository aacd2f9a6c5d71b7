"""What cannot be kept in step is refused, and the optimizer is left as it was."""

import importlib

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import TF_KERAS, Twins, by_rank, families, kit_of, noise

pytestmark = pytest.mark.ranks(2)


@families("torch", "legacy")
def test_bad_arguments_leave_the_optimizer_plain(family):
    optimizer = kit_of(family).adam()
    kind = type(optimizer)
    cases = [
        ({"accumulate": 0}, ValueError, "accumulate must be from 1"),
        ({"accumulate": 2.0}, TypeError, "accumulate must be an integer"),
        ({"accumulate": 2, "backward_passes_per_step": 2}, ValueError, "not both"),
        ({"clip": 1.0}, TypeError, "clip must be a Clip"),
        ({"loss_scale": "auto"}, ValueError, "loss_scale must be"),
        ({"op": dist.Max}, ValueError, "Average, Sum or Adasum"),
        ({"op": dist.Sum, "gradient_predivide_factor": 2}, ValueError, "needs op=Average"),
        ({"gradient_predivide_factor": 0}, ValueError, "positive and finite"),
        ({"compression": "fp16"}, TypeError, "compression must be"),
        ({"broadcast": "no"}, TypeError, "True or False"),
        ({"process_set": [0]}, TypeError, "process_set must be"),
    ]
    for arguments, error, message in cases:
        with pytest.raises(error, match=message):
            dist.DistributedOptimizer(optimizer, **arguments)
    with pytest.raises(TypeError, match="must be Keras layers"):
        dist.PartialDistributedOptimizer(optimizer, local_layers=["dense"])
    assert type(optimizer) is kind
    with pytest.raises(ValueError, match="already distributed"):
        dist.DistributedOptimizer(dist.DistributedOptimizer(optimizer))


@families("tensorflow")
def test_other_optimizers_are_refused(family):
    kit = kit_of(family)
    for other in ("adam", kit.optimizers.Adam, kit.tf.compat.v1.train.AdamOptimizer(), kit.model()):
        with pytest.raises(TypeError, match="an optimizer of Keras 3 or tf_keras"):
            dist.DistributedOptimizer(other)
    strategy = kit.tf.distribute.OneDeviceStrategy("CPU")
    with strategy.scope(), pytest.raises(dist.DistoptError, match="strategy is active"):
        dist.DistributedOptimizer(kit.adam())
    patched = kit.adam()
    patched.apply = lambda *arguments: None
    with pytest.raises(dist.DistoptError, match="replaced on the instance"):
        dist.DistributedOptimizer(patched)


@families("torch", *TF_KERAS)
def test_a_release_without_a_hook_is_refused_when_it_is_wrapped(family):
    kit = kit_of(family)
    hook = {"torch": "apply", "tf_keras": "aggregate_gradients", "legacy": "_aggregate_gradients"}
    optimizer = kit.adam()
    with pytest.MonkeyPatch.context() as patch:
        for kind in type(optimizer).__mro__:
            if hook[family] in vars(kind):
                patch.delattr(kind, hook[family])
        with pytest.raises(dist.DistoptError, match=f"has no Optimizer.{hook[family]}"):
            dist.DistributedOptimizer(optimizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.import_module("distopt.keras.hooks"), "_installed", set())
        patch.delattr(
            f"{kit.keras.__name__}.src.saving.serialization_lib.get_build_and_compile_config"
        )
        with pytest.raises(dist.DistoptError, match="has no get_build_and_compile_config"):
            dist.DistributedOptimizer(optimizer)
    assert not hasattr(optimizer, "flush")


@families("torch")
def test_settings_that_would_apply_twice_or_differ_between_ranks_are_refused(family):
    kit = kit_of(family)
    with pytest.raises(ValueError, match="already has gradient_accumulation_steps"):
        dist.DistributedOptimizer(kit.adam(gradient_accumulation_steps=2), accumulate=2)
    for scaling in (kit.adam(loss_scale_factor=8.0), kit.LossScaleOptimizer(kit.adam())):
        with pytest.raises(ValueError, match="Remove that, or loss_scale="):
            dist.DistributedOptimizer(scaling, loss_scale="dynamic")

    twins = Twins(kit, lambda: kit.adam(global_clipnorm=1.0))
    twins.optimizer.register_local_var(twins.variables[0])
    with pytest.raises(dist.DistoptError, match="Use clip=ClipNorm"):
        twins.step(noise(0))

    twins = Twins(kit)
    twins.variables[0].overwrite_with_gradient = True
    with pytest.raises(dist.DistoptError, match="float8"):
        twins.step(noise(0))

    twins = Twins(kit, backward_passes_per_step=4)
    for _ in range(5 + dist.rank()):
        twins.step(noise(0))
    with pytest.raises(dist.MismatchError, match="flushed after 2 passes"):
        twins.optimizer.flush()
    assert kit.iterations(twins.optimizer) == 5 + dist.rank()

    built = kit.optimizers.SGD()
    built.build([variable := kit.keras.Variable([1.0])])
    variable.overwrite_with_gradient = True
    with pytest.raises(dist.DistoptError, match="float8"):
        dist.DistributedOptimizer(built)

    twins = Twins(kit, lambda: kit.adam(gradient_accumulation_steps=4))
    for _ in range(5 + dist.rank()):
        twins.step(noise(0))
    with pytest.raises(dist.MismatchError, match="flushed after 2 passes"):
        twins.optimizer.flush()
    twins.step(noise(0))
    assert not twins.optimizer.stepped


@families("torch", "tf_keras")
def test_a_bad_pass_leaves_the_window_as_it_was(family):
    kit = kit_of(family)
    twins = Twins(kit, accumulate=2)
    twins.update(by_rank(0), by_rank(1))
    for weight, error in ((-1, ValueError), (np.nan, ValueError), ([1, 2], TypeError)):
        with pytest.raises(error, match="weight must be"):
            twins.step(noise(0), weight=weight)
    with pytest.raises(ValueError, match="not built for the variable"):
        kit.stepper(twins.optimizer, kit.variables())(noise(0))
    with pytest.raises(ValueError, match="listed twice"):
        kit.stepper(twins.optimizer, twins.variables[:1] * 2)(noise(0)[:1] * 2)
    with pytest.raises(ValueError, match=r"'v1.*shape \(2,\), but its gradient has \(1,\)"):
        twins.step(noise(0, shapes=[(3, 2), (1,), ()]))
    twins.update(by_rank(2), by_rank(3))
    twins.check()


@families(*TF_KERAS)
def test_gradients_that_are_still_scaled_are_refused(family):
    kit = kit_of(family)
    twins = Twins(kit, loss_scale=8)
    twins.optimizer.get_scaled_loss(kit.tf.constant(1.0))
    with pytest.raises(dist.DistoptError, match="get_unscaled_gradients"):
        kit.stepper(twins.optimizer, twins.variables)(noise(0))


@families("torch", "tensorflow")
def test_a_local_nan_without_weight_is_no_overflow(family):
    kit = kit_of(family)
    shared, local = variables = [kit.keras.Variable([1.0]) for _ in range(2)]
    optimizer = dist.DistributedOptimizer(
        kit.optimizers.SGD(0.5), loss_scale="dynamic", local=[local]
    )
    value = np.nan if dist.rank() else optimizer.loss_scale
    optimizer.apply(kit.tensors([np.float32([value])] * 2), variables, weight=1 - dist.rank())
    assert optimizer.stepped and shared.numpy() == 0.5 and local.numpy() == (0.5, 1)[dist.rank()]


@families("tensorflow")
def test_a_weight_for_a_tapes_gradients_is_refused_in_a_window_too(family):
    import tensorflow as tf

    from distopt.tensorflow import DistributedGradientTape

    kit = kit_of(family)
    variable = kit.keras.Variable([1.0])
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(), accumulate=2)
    with DistributedGradientTape(tf.GradientTape()) as tape:
        loss = tf.reduce_sum(variable * 2)
    with pytest.raises(ValueError, match="already reduced"):
        optimizer.apply(tape.gradient(loss, [variable]), [variable], weight=3)
