"""`KerasState`."""

from collections.abc import Iterable, Iterator
from typing import Any

from distopt.base.checks import check_integer
from distopt.base.identity import distinct
from distopt.collectives.joining import join
from distopt.elastic import ObjectState
from distopt.elastic.parts import Part
from distopt.keras.elastic.parts import ModelPart, OptimizerPart, build, find_part
from distopt.keras.models import optimizers_of
from distopt.keras.values import to_array
from distopt.traced.keras_variables import is_layer
from distopt.training.batches.sampler import BatchSampler


class KerasState(ObjectState):
    """An `ObjectState` that also restores Keras's models, optimizers and variables.

    The model must be built. The optimizer is the model's unless given. With a `BatchSampler` among
    the values, its `accumulate` follows that sampler's plan.

    >>> state = KerasState(model, sampler=sampler, checkpoint="run")
    >>> run(lambda state: state.fit(x, y, epochs=10))(state)
    """

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **values: Any
    ) -> None:
        if not is_layer(model):
            raise TypeError(f"model must be a Keras model, not {type(model).__name__}.")
        ModelPart(model)  # refuses one that is not built
        if optimizer is None:
            optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and all(each is optimizer for _, each in optimizers_of(model)):
            build(optimizer, model.trainable_variables)
        self._fit: dict[str, Any] = {"stopped": [], "epochs": None, "callbacks": {}}
        self._seeds: list[tuple[Any, Any]] = []
        super().__init__(model=model, optimizer=optimizer, **values)

    def steps(self) -> Iterator[Iterator[list[int]]]:
        """For each update that is left in the sampler's epoch, this rank's lists of indices.

        A short last batch may have fewer, or none on some ranks. Its update is made all the same.

        >>> for micro_batches in state.steps():
        ...     for indices in micro_batches:
        ...         model.train_on_batch(x[indices], y[indices])
        ...     state.commit()
        """
        sampler = self._sampler()
        updates, steps = sampler._updates_left(), sampler.steps()
        for update, micro_batches in zip(updates, steps, strict=False):
            yield self._to_the_update(micro_batches, update.is_even)
        next(steps, None)  # which moves on to the next epoch

    def fit(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        epochs: int,
        callbacks: Iterable[Any] = (),
        steps_per_commit: int = 1,
        **options: Any,
    ) -> Any:
        """`model.fit` on the sampler's batches, from its place on, with commits.

        Every rank gives all of the data: arrays, or as `x` a function from a list of indices to a
        batch. `options` go to `model.fit`. Returns the history since the last change of the ranks.
        """
        from distopt.keras.elastic import fitting  # which imports Keras

        every = check_integer("steps_per_commit", steps_per_commit, 1)
        data = x if callable(x) else fitting.rows_of((x, y, sample_weight), self._sampler())
        return fitting.fit(
            self, data, check_integer("epochs", epochs, 0), callbacks, every, options
        )

    def save(self) -> None:
        super().save()
        models = [leaf for leaf in self._leaves() if isinstance(leaf, ModelPart)]
        self._seeds = [(seed, to_array(seed).copy()) for each in models for seed in each.seeds()]

    def restore(self) -> None:
        super().restore()
        for seed, value in self._seeds:
            seed.assign(value)

    def _to_the_update(self, micro_batches: list[list[int]], is_even: bool) -> Iterator[list[int]]:
        yield from micro_batches
        if not is_even:
            join()
        elif len(micro_batches) < self._sampler().plan.passes:
            self._flush()

    def _flush(self) -> None:
        self._settle()
        for leaf in self._leaves():
            if isinstance(leaf, OptimizerPart) and leaf.pipeline and leaf.pipeline.window.passes():
                leaf.target.flush()

    def _sampler(self) -> BatchSampler:
        if len(samplers := self._samplers()) != 1:
            raise ValueError("This needs one BatchSampler, as in KerasState(model, sampler=...).")
        return samplers[0]

    def _find_part(self, value: Any) -> Part | None:
        return find_part(value, self.model)

    def _values(self) -> dict[str, Any]:
        return {**super()._values(), "_fit": self._fit}

    def _parts(self) -> dict[str, Part]:
        parts = super()._parts()
        leaves = [leaf for part in parts.values() for leaf in part.leaves()]
        others = [each for _, each in optimizers_of(self.model)]
        for leaf in leaves:
            if isinstance(leaf, OptimizerPart) and leaf.pipeline:
                others += leaf.pipeline.replica.models.attached
        new = distinct(others, without=(leaf.target for leaf in leaves))
        found = filter(None, map(self._find_part, new))
        return parts | {f"attached {i}": part for i, part in enumerate(found)}
