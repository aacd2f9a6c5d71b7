"""Combines the ranks' gradients.

Ranks trace their graphs separately, so what a rank sends never depends on which gradients it has:
a missing one travels as zeros, and a vector beside the gradients says which exist.
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import distopt
from distopt.collectives.arguments import Adasum, Average, Max, Sum
from distopt.collectives.compression import NoCompression, wire_of
from distopt.collectives.objects import broadcast_object
from distopt.keras.frameworks.base import Tensor, Truth, Variable, negated
from distopt.keras.settings import Settings
from distopt.keras.update.gradients import Gradient, are_finite, multiply
from distopt.keras.update.ranks import Ranks
from distopt.traced.graph_calls import label_of
from distopt.traced.keras_statistics import LABEL, Mean
from distopt.traced.probes import Probe

_NAME = "gradients"


def sparse() -> Any:
    return importlib.import_module("distopt.keras.update.sparse")


class Passenger(NamedTuple):
    """What the replica sends along with the gradients."""

    probe: Probe
    statistics: Mean | None
    needs_repair: Variable  # takes the verdict of a compiled check


class Exchange:
    def __init__(self, ranks: Ranks, settings: Settings, purpose: str) -> None:
        self._ranks, self._framework = ranks, ranks.framework
        self._settings = settings
        self._purpose = purpose
        self._has_agreed = settings.sparse_as_dense or not self._framework.has_sparse_gradients
        self.sparse_positions: frozenset[int] = frozenset()
        self.buffers: dict[int, Variable] = {}  # by position; they are written and never read

    def add_buffers(self, gradients: Sequence[Gradient]) -> None:
        framework = self._framework
        if self._ranks.size() > 1 and self._settings.op is not Adasum:
            for gradient in gradients:
                if not gradient.is_local and framework.needs_buffer(variable := gradient.variable):
                    how = (tuple(variable.shape), framework.dtype(variable))
                    name = f"gradient_{gradient.position}"
                    self.buffers[gradient.position] = framework.cell(name, *how)

    def conform(self, gradients: Sequence[Gradient]) -> None:
        """Makes each gradient sparse on every rank, or on none."""
        if not self._has_agreed:
            self.sparse_positions, self._has_agreed = self._agree_on_sparse(gradients), True
        for gradient in gradients:
            if gradient.position in self.sparse_positions and not sparse().is_compiling():
                sparse().make_sparse(gradient, self._framework.dtype(gradient.variable))
            elif gradient.rows is not None:
                sparse().make_dense(gradient)

    def catch_up(self, root_rank: int) -> None:
        """A rank that joined before its first pass has missed the agreement of `conform`."""
        own = (self.sparse_positions, self._has_agreed)
        where = self._ranks.process_set
        self.sparse_positions, self._has_agreed = broadcast_object(own, root_rank, "join", where)

    def active_ranks(self) -> Tensor:
        """The number of those that are not in `join()`."""
        return self._total(self._framework.tensor(1, "float32"))[1]

    def run(
        self,
        gradients: Sequence[Gradient],
        weight: Tensor,
        checks_overflow: bool,
        note: str = "",
        is_weighted: bool = False,
        passenger: Passenger | None = None,
    ) -> tuple[Tensor, Truth]:
        """Returns the ranks' mean `weight`, and whether all local variables' gradients are finite.

        The ranks must agree on `note`, and on whether there is a weight. If `is_weighted`, the
        gradients have been multiplied by it, and both may come back divided by one number.
        """
        framework, settings = self._framework, self._settings
        local = [gradient for gradient in gradients if gradient.is_local]
        finite = are_finite(framework, local) if checks_overflow else True
        if self._ranks.size() == 1:
            return weight, finite
        shared = [gradient for gradient in gradients if not gradient.is_local]
        extras = {"which gradients exist": self._flags([g.exists for g in shared])}
        if weight is not None and settings.compression is NoCompression:
            extras["weight"] = weight
        elif weight is not None:
            weight = self._send_ahead(gradients, weight, is_weighted)
        if local and checks_overflow:
            extras["overflows"] = 1 - framework.tensor(finite, "float32")
        context = f"{self._purpose}{note}"
        slices = [gradient for gradient in shared if gradient.rows is not None]
        needs_ranks = bool(local or slices) if settings.op is Average else "weight" in extras
        dense = [gradient for gradient in shared if gradient.rows is None]
        totals, ranks = self._reduce(dense, extras, context, needs_ranks, passenger)
        if settings.op is Average and needs_ranks:
            for gradient in slices + local if settings.scale_local_gradients else slices:
                if gradient.values is not None:
                    divisor = framework.tensor(ranks, framework.dtype(gradient.values))
                    gradient.values = gradient.values / divisor
        if slices:
            sparse().gather(slices, f"sparse {_NAME}", context, settings.process_set)

        if unsure := [i for i, gradient in enumerate(shared) if gradient.exists is not True]:
            found = framework.truths(totals["which gradients exist"] > 0)
            for i in unsure:
                shared[i].exists = found[i]
        if "weight" in totals:
            weight = totals["weight"]
            weight = (
                weight if settings.op is Average else weight / framework.tensor(ranks, "float32")
            )
        return weight, totals["overflows"] == 0 if "overflows" in totals else True

    def carry(self, passenger: Passenger) -> None:
        """For an update whose gradients do not travel, or not before it."""
        self.average(passenger.statistics, passenger)

    def average(self, statistics: Mean | None, passenger: Passenger | None = None) -> None:
        if statistics or passenger:
            results = self._framework.collectives.allreduce(
                [*([statistics.sent] if statistics else ()), *self._answer_for(passenger)],
                *("the replica" if passenger else LABEL, Average),
                context=self._purpose,
                process_set=self._settings.process_set,
                over_active=True,
                probe=passenger and passenger.probe,
            )
            self._hear(passenger, results)
            if statistics:
                statistics.assign(results[0])

    def all_finite(self, gradients: Sequence[Gradient]) -> Truth:
        """On every rank, for gradients that do not travel."""
        framework = self._framework
        overflows = framework.tensor(negated(are_finite(framework, gradients)), "int32")
        return self._ranks.allreduce(overflows, "overflows", Max) == 0

    def combine_updates(self, variables: Sequence[Variable], before: Sequence[Tensor]) -> None:
        """Puts the Adasum of all ranks' changes in place of this rank's own."""
        framework = self._framework
        changes = [
            Gradient(variable, 0, False, framework.peek(variable) - old)
            for variable, old in zip(variables, before, strict=True)
        ]
        self._reduce(changes, {}, self._purpose, False)
        for change, old in zip(changes, before, strict=True):
            change.variable.assign(old + change.values)

    def _total(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the ranks' weights, and the number of those that are not in `join()`."""
        framework = self._framework
        sent = framework.stack([weight, framework.tensor(1, "float32")])
        sums = self._ranks.allreduce(sent, "batch sizes", Sum)
        return sums[0], sums[1]

    def _send_ahead(
        self, gradients: Sequence[Gradient], weight: Tensor, is_weighted: bool
    ) -> Tensor:
        """Sixteen bits would round a weight, and may not hold weighted sums."""
        total, ranks = self._total(weight)
        if not is_weighted:
            return total / ranks
        multiply(self._framework, gradients, ranks / self._framework.where(total > 0, total, 1.0))
        return self._framework.tensor(total > 0, "float32")

    def _flags(self, truths: list[Truth]) -> Tensor:
        framework = self._framework
        if all(isinstance(truth, bool) for truth in truths):
            return framework.tensor(np.array(truths, np.float32), "float32")
        return framework.stack([framework.tensor(truth, "float32") for truth in truths])

    def _reduce(
        self,
        dense: list[Gradient],
        extras: dict[str, Tensor],
        context: str,
        needs_ranks: bool,
        passenger: Passenger | None = None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the reduced `extras`, and on request how many ranks are not in `join()`."""
        framework, settings = self._framework, self._settings
        for gradient in dense:
            if gradient.values is None:
                variable = gradient.variable
                gradient.values = framework.zeros(variable.shape, framework.dtype(variable))
        compression, factor = settings.compression, settings.gradient_predivide_factor
        wire = wire_of(compression, settings.op)
        others = list(extras.values())
        if wire:
            compression = NoCompression
            # These are flags, which must not be rounded to zero.
            others = others if factor == 1 else [flags * factor for flags in others]
        packed = [compression.compress(gradient.values) for gradient in dense]
        counter = [framework.zeros((), "int32")] if needs_ranks else []
        statistics = passenger and passenger.statistics
        riding = None if wire else statistics  # sixteen bits would round them
        others += [riding.sent] if riding else []
        if passenger:
            passenger.probe.gradients = len(dense)
        results = framework.reduce_gradients(
            [*(sent for sent, _ in packed), *others, *counter, *self._answer_for(passenger)],
            [gradient.variable for gradient in dense],
            *(_NAME, settings.op, 1 / factor, factor),
            labels=[
                *(label_of(gradient.variable) for gradient in dense),
                *extras,
                LABEL,
            ],
            context=context,
            process_set=settings.process_set,
            wire=wire,
            over_active=True,
            counts_active=needs_ranks,
            probe=passenger and passenger.probe,
        )
        self._hear(passenger, results)
        for gradient, result, (_, how) in zip(dense, results, packed, strict=False):
            gradient.values = compression.decompress(result, how)
            buffer = self.buffers.get(gradient.position)
            if buffer is not None and framework.is_traced(result) and result.dtype == buffer.dtype:
                buffer.assign(result)
        ranks = results.pop() if needs_ranks else None
        if riding:
            riding.assign(results[-1])
        else:
            self.average(statistics)
        return dict(zip(extras, results[len(dense) :], strict=False)), ranks

    def _answer_for(self, passenger: Passenger | None) -> list[Tensor]:
        is_compiled = passenger and passenger.probe.is_compiled
        return [self._framework.zeros((), "int32")] if is_compiled else []

    def _hear(self, passenger: Passenger | None, results: list[Tensor]) -> None:
        if passenger and passenger.probe.is_compiled:
            passenger.needs_repair.assign(results.pop() > 0)

    def _agree_on_sparse(self, gradients: Sequence[Gradient]) -> frozenset[int]:
        """Those that are sparse on some rank and dense on none. XLA takes dense ones only."""
        kinds = np.array(
            [0 if g.values is None else 1 + (g.rows is None) for g in gradients], np.int32
        )
        if self._ranks.size() > 1:
            where = self._ranks.process_set
            kinds = distopt.allreduce(kinds, name=f"kinds of {_NAME}", op=Max, process_set=where)
        if 1 not in kinds or sparse().is_compiling():
            return frozenset()
        return frozenset(g.position for g, kind in zip(gradients, kinds, strict=True) if kind == 1)
