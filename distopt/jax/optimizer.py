"""`DistributedOptimizer`. Optax is imported only when one is made, since Keras does without it."""

from typing import Any

from distopt.base.checks import check_integer
from distopt.collectives.arguments import Average
from distopt.collectives.compression import Compressor, NoCompression, check_compression
from distopt.training.clipping import Clip, check_clip
from distopt.training.diloco import DiLoCo, check_local_steps
from distopt.training.loss_scale import LossScale, check_loss_scale
from distopt.world.process_sets import ProcessSet, global_process_set, is_member


def DistributedOptimizer(
    optax_transformation: Any,
    accumulate: int = 1,
    clip: Clip | None = None,
    loss_scale: LossScale | float | str | None = None,
    *,
    compression: Compressor = NoCompression,
    local_steps: DiLoCo | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an Optax transformation whose updates are those of one process on the whole batch.

    Wrap the whole chain: what comes before the wrapper sees only this rank's gradients.

    `update(grads, state, params, weight=None, flush=False, **extra_args)` makes one pass. It needs
    the `params`, to check that all ranks have the same. `weight` is the number of items that the
    loss is a mean over. `flush=True` ends the window with this pass. Until a window ends, and when
    it overflows or has no weight, the updates are zeros. Of the extra arguments, `value`, `grad`
    and `value_fn` become those of the whole batch.

    The state has the `inner_state`, the `loss_scale` by which to multiply the loss, the `grad_norm`
    before the clip, and whether the last pass has `stepped`.

    >>> optimizer = DistributedOptimizer(optax.adamw(1e-3), clip=ClipNorm(1.0))
    >>> opt_state = optimizer.init(params)
    >>> updates, opt_state = optimizer.update(grads, opt_state, params, weight=len(labels))
    >>> params = optax.apply_updates(params, updates)

    Args:
        accumulate: The passes in a window, after which the ranks exchange their gradients.
        clip: Applies to the whole batch's gradient, after unscaling.
        loss_scale: `"dynamic"`, a `LossScale` or a fixed number.
        compression: How gradients travel, such as `Compression.bf16` or `Compression.int8`.
        local_steps: A `DiLoCo`, with which hosts exchange no gradients, and their weights seldom.
    """
    import optax

    from distopt.jax.pipeline import Pipeline

    if not all(callable(getattr(optax_transformation, name, None)) for name in ("init", "update")):
        raise TypeError(
            "optax_transformation must have init and update, as optax.adam(1e-3) has, but is "
            f"{optax_transformation!r:.80}."
        )
    is_member(process_set)  # fails before init()
    pipeline = Pipeline(
        optax.with_extra_args_support(optax_transformation),
        check_integer("accumulate", accumulate, 1, 2**31 - 1),
        check_clip(clip),
        check_loss_scale(loss_scale),
        check_compression(compression),
        check_local_steps(local_steps, compression, Average, process_set),
        process_set,
    )
    return optax.GradientTransformationExtraArgs(pipeline.init, pipeline.update)
