"""All that distopt keeps beside one optimizer."""

import dataclasses

from distopt.base.identity import distinct
from distopt.keras.frameworks.base import Variable
from distopt.keras.settings import Settings
from distopt.keras.update.exchange import Exchange
from distopt.keras.update.family import Family
from distopt.keras.update.gradients import Variables
from distopt.keras.update.lossy import ErrorFeedback, OuterSteps
from distopt.keras.update.ranks import Ranks
from distopt.keras.update.scaling import Scaler
from distopt.keras.update.windows import window_for
from distopt.traced.arguments import Local
from distopt.training.diloco import OuterLoop
from distopt.training.memory import Memory
from distopt.training.reducers import lossy_reducer_for

NO_NORM = -1.0  # a NaN would trip jax_debug_nans


class State:
    def __init__(self, family: Family, settings: Settings, local: Local) -> None:
        self.family = family
        self.framework = framework = family.framework
        self.ranks = Ranks(framework, settings.process_set)
        self.inner = Ranks(framework, settings.inner().process_set)  # that exchange gradients
        self._make_stages(settings)  # which may refuse, before anything is marked as local
        self.variables = Variables(framework, local)
        self._make_lossy_stages(settings)

        policy = settings.loss_scale
        self.own_scaler = Scaler.create(framework, policy) if policy.skips_overflows else None
        self.scaler = self.own_scaler  # or that of a LossScaleOptimizer
        # 0 before a graph has broadcast; then 1, or for a moment 2 if the weights differed.
        self.has_started = framework.cell("has_started", (), "int32")
        self.stepped = framework.cell("stepped", (), "bool")
        self.grad_norm = framework.cell("grad_norm", (), "float32", NO_NORM)
        self.needs_repair = framework.cell("needs_repair", (), "bool")
        self.statistics: list[Variable] = []  # that the last pass averaged, as a flush must too
        self.has_passes = False

    def _make_lossy_stages(self, settings: Settings) -> None:
        """They outlast a generation."""
        self.memory = Memory()
        self.feedback: ErrorFeedback | None = None
        self.outer_steps: OuterSteps | None = None
        if settings.local_steps:
            loop = OuterLoop(settings.local_steps, settings.compression)
            self.memory = loop.memory
            self.outer_steps = OuterSteps(self.framework, self.variables, loop)
        elif reducer := lossy_reducer_for(settings.compression, settings.process_set):
            self.memory, self.feedback = reducer.memory, ErrorFeedback(self.framework, reducer)

    def _make_stages(self, settings: Settings) -> None:
        self.settings, family = settings, self.family
        purpose = f"{type(family.optimizer).__name__} with {settings.describe()}"
        if family.own_window():  # Keras's sums are dense
            purpose += f", and gradient_accumulation_steps={family.own_window()}"
            settings = dataclasses.replace(settings, sparse_as_dense=True)
        self.exchange = Exchange(self.inner, settings.inner(), purpose)
        self.window = window_for(
            family, settings, self.exchange, lambda: family.scale_to_undo(self.scaler)
        )

    def scales(self) -> list[Variable]:
        return [self.scaler.scale, self.scaler.streak] if self.scaler else []

    def present_scale(self) -> float:
        """Not for a graph."""
        return float(self.scaler.value()) if self.scaler else 1.0

    def follow_scale(self, before: float) -> None:
        """Keras's own sums of an open window carry the loss scale, which has been replaced.

        They must carry it, because they do in saved files, which Keras itself may load.
        """
        if (sums := self.window.sums()) and (factor := self.present_scale() / before) != 1:
            for total in sums:
                total.assign(self.framework.read(total) * factor)

    def shared_state(self) -> list[Variable]:
        """The plain optimizer's variables that must be the same on every rank."""
        unshared = self.window.sums()
        for variable in self.variables.known_as_local():
            unshared += self.family.slots_of(variable)
        excluded = set(map(id, unshared))
        return [variable for variable in self.family.state() if id(variable) not in excluded]

    def own_variables(self) -> list[Variable]:
        scaling = [self.own_scaler.scale, self.own_scaler.streak] if self.own_scaler else []
        return [self.has_started, self.stepped, self.grad_norm, *scaling, *self.window.cells()]

    def all_variables(self) -> list[Variable]:
        """Those that an update may change."""
        everything = [*self.variables.all, *self.family.state(), *self.own_variables()]
        everything += [*self.scales(), *(self.scaler.mirrors if self.scaler else ())]
        everything += [self.needs_repair, *filter(self.family.reaches, self.statistics)]
        return distinct(everything)
