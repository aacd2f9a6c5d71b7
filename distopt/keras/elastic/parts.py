"""How Keras's models and optimizers are committed and restored."""

from collections.abc import Sequence
from typing import Any

from distopt.base.errors import DistoptError
from distopt.elastic.parts import Part, plain_part_of
from distopt.keras.frameworks import framework_named
from distopt.keras.frameworks.base import Variable
from distopt.keras.models import has_local_variables
from distopt.keras.update.pipeline import Pipeline
from distopt.traced import adapted, keras_hyperparameters, keras_variables
from distopt.traced.keras_library import backend_of, inner_of, library_of, variables_of
from distopt.traced.variable_parts import Variables
from distopt.training import memory
from distopt.training.batches.plan import BatchPlan
from distopt.world import lifecycle
from distopt.world.process_sets import global_process_set

_ALL_ALIKE = (
    "A state is the same on all ranks, so its optimizers can have neither local variables nor a "
    "process set."
)


def find_part(value: Any, model: Any) -> Part | None:
    if keras_variables.is_layer(value):
        return ModelPart(value)
    if hasattr(type(value), "apply_gradients"):
        return OptimizerPart(value, model)
    return Variables([value]) if keras_variables.is_variable(value) else plain_part_of(value)


def build(optimizer: Any, variables: Sequence[Variable]) -> None:
    """A newcomer needs the variables that the others' values go into."""
    if not hasattr(inner := inner_of(optimizer), "build"):
        inner._create_all_weights(variables)
    elif not _is_built(optimizer):
        (optimizer if library_of(optimizer) == "keras" else inner).build(variables)
    if (pipeline := _pipeline_of(optimizer)) and not pipeline.variables.all:
        pipeline.adopt(pipeline.family.known_variables() or variables)


class _KerasVariables(Variables):
    def __init__(self, target: Any, variables: Sequence[Variable]) -> None:
        super().__init__(variables)
        self.target, self._framework = target, framework_named(backend_of(library_of(target)))

    def _array_of(self, variable: Variable) -> Any:
        return self._framework.to_array(self._framework.peek(variable))


class ModelPart(_KerasVariables):
    def __init__(self, model: Any) -> None:
        if not (model.built or getattr(model, "_is_graph_network", False)):
            raise ValueError("The model has no weights yet. Build it before you make the state.")
        super().__init__(model, list(filter(keras_variables.is_numeric, model.weights)))

    def write(self, tree: Any) -> None:
        super().write(tree)
        adapted.refresh(self.target)

    def outline(self) -> dict[str, str]:
        if has_local_variables(self.target):
            raise ValueError(_ALL_ALIKE)
        return super().outline()

    def settle(self) -> None:
        """While JAX trains, the variables' values are outside the model."""
        getattr(self.target, "state_sync", getattr(self.target, "jax_state_sync", tuple))()

    def restart(self, plan: BatchPlan | None) -> None:
        model = self.target
        if hasattr(model, "train_function"):
            model.train_function = None
        if self._framework.is_functional:  # a step that fails takes their values with it
            vars(model).pop("_jax_state", None)
            for variable in model.metrics_variables:
                variable.assign(self._framework.zeros(variable.shape, variable.dtype))

    def seeds(self) -> list[Variable]:
        """Each rank's own."""
        layers = self.target._flatten_layers()
        return [each.state for layer in layers for each in vars(layer).get("_seed_generators", ())]


class OptimizerPart(_KerasVariables):
    def __init__(self, optimizer: Any, model: Any) -> None:
        self._model, self.pipeline = model, _pipeline_of(optimizer)
        if not _is_built(optimizer):
            raise ValueError(
                "An optimizer of the state has no variables yet. Call optimizer.build(variables) "
                "before you make the state."
            )
        if pipeline := self.pipeline:
            pipeline.scaler = optimizer._distopt_scaler()
            variables = pipeline.family.state() + pipeline.scales()
            self._parts = pipeline.family.parts()
        else:
            self._parts = [optimizer]
            rate = getattr(optimizer, "_learning_rate", getattr(optimizer, "learning_rate", None))
            variables = [*variables_of(optimizer), rate]
        super().__init__(optimizer, list(filter(keras_variables.is_variable, variables)))

    def read(self) -> Any:
        settings = list(map(keras_hyperparameters.plain_attributes, self._parts))
        tree = {"variables": super().read(), "settings": settings}
        if self.pipeline and (arrays := self.pipeline.memory.arrays):
            tree[memory.KEY] = {"format": memory.FORMAT, "arrays": dict(arrays)}
        return tree

    def write(self, tree: Any) -> None:
        saved = tree.get(memory.KEY)
        arrays = memory.check_saved(saved["format"], saved["arrays"]) if saved else {}
        super().write(tree["variables"])
        for part, settings in zip(self._parts, tree["settings"], strict=True):
            vars(part).update(settings)
        if self.pipeline:
            self.pipeline.memory.load(arrays)
            self.pipeline.window.clear(keeps_count=True)
            if self.pipeline.scaler:
                self.pipeline.scaler.update_mirrors()

    def outline(self) -> dict[str, str]:
        if self.pipeline and self.pipeline.settings.process_set is not global_process_set:
            raise ValueError(_ALL_ALIKE)
        return {"": type(self.target).__name__, **super().outline()}

    def restart(self, plan: BatchPlan | None) -> None:
        if (pipeline := self.pipeline) is None:
            return
        if plan and not pipeline.window.takes_weights:
            raise ValueError(
                "A window follows the sampler's plan only as accumulate=. Remove "
                "backward_passes_per_step and gradient_accumulation_steps."
            )
        passes = plan.passes if plan else pipeline.settings.accumulate
        if lifecycle.seat() or passes != pipeline.settings.accumulate:
            if pipeline.has_passes and not lifecycle.seat():
                raise DistoptError(f"The plan has {passes} passes. Wrap with accumulate={passes}.")
            pipeline.restart(passes, self._model)

    def settle(self) -> None:
        self.progress()

    def merge(self) -> None:
        if self.pipeline:
            self.pipeline.replica.merge()

    def check(self, is_exact: bool) -> None:
        if is_exact and self.pipeline and self.pipeline.window.passes():
            raise DistoptError(
                "check_host_updates() or commit() was called between the passes of an update, "
                "whose gradients a recovery would lose. Take the micro-batches from "
                "state.steps(), and commit after the last."
            )

    def progress(self) -> object:
        """A skipped update shows in the loss scale."""
        pipeline = self.pipeline
        shown = [*pipeline.family.counters(), *pipeline.scales()] if pipeline else []
        return [self._array_of(variable).item() for variable in shown] or None


def _pipeline_of(optimizer: Any) -> Pipeline | None:
    pipeline: Pipeline | None = getattr(optimizer, "_distopt", None)
    return pipeline


def _is_built(optimizer: Any) -> bool:
    if library_of(optimizer) == "keras":
        return bool(optimizer.built)
    inner = inner_of(optimizer)
    return hasattr(inner, "_index_dict") if hasattr(inner, "build") else bool(inner.weights)
