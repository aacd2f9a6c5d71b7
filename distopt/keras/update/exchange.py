"""Combines the ranks' gradients.

Ranks trace their graphs separately, so what a rank sends never depends on which gradients it has:
a missing one travels as zeros, and a vector beside the gradients says which exist.
"""

import enum
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Adasum, Average, Max, Sum
from distopt.collectives.compression import Lossy, NoCompression
from distopt.collectives.objects import broadcast_object
from distopt.keras.frameworks.base import Tensor, Truth, Variable, negated
from distopt.keras.settings import Settings
from distopt.keras.update.gradients import Gradient, are_finite, fill_missing, weigh
from distopt.keras.update.overlap import Overlap
from distopt.keras.update.ranks import Ranks
from distopt.traced import graph_calls
from distopt.traced.checks import Probe
from distopt.traced.keras_statistics import LABEL, Mean
from distopt.traced.naming import label_of
from distopt.training.active import ActiveRanks
from distopt.training.forms import ABSENT, DENSE, SPARSE, agree_on_forms
from distopt.training.reducers import reducer_for

_NAME = "gradients"


def sparse() -> Any:
    return importlib.import_module("distopt.keras.update.sparse")


class Weighing(enum.Enum):
    """What gradients are, given their weight."""

    MEAN = enum.auto()  # over so many items
    WEIGHTED_SUM = enum.auto()  # of means, each times its items
    SUM = enum.auto()  # of so many passes


class Rider(NamedTuple):
    """What the replica sends along with the gradients."""

    probe: Probe
    statistics: Mean | None
    needs_repair: Variable  # takes the verdict of a compiled check


class Exchange:
    def __init__(self, ranks: Ranks, settings: Settings, purpose: str) -> None:
        self._ranks, self._framework = ranks, ranks.framework
        self._settings = settings
        self._purpose, self._reducer = purpose, reducer_for(settings.compression, settings.op)
        self._overlap = Overlap(ranks, settings)
        self._is_lossy = isinstance(settings.compression, Lossy)
        self._has_agreed = settings.sparse_as_dense or not self._framework.has_sparse_gradients
        self._labels: dict[int, str] = {}  # by the variable's id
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

    def fill_buffers(self, gradients: Sequence[Gradient]) -> None:
        for gradient in gradients:
            buffer, values = self.buffers.get(gradient.position), gradient.values
            is_traced = buffer is not None and self._framework.is_traced(values)
            if buffer is not None and is_traced and values.dtype == buffer.dtype:
                buffer.assign(values)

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
        weighing: Weighing,
        checks_overflow: bool = False,
        note: str = "",
        rider: Rider | None = None,
    ) -> tuple[Tensor, Truth]:
        """Returns the ranks' mean `weight`, and whether all local variables' gradients are finite.

        The ranks must agree on `note`, and on whether there is a weight. Weighted sums and their
        weight may come back divided by one number. With a lossy compression, dense gradients are
        only weighed.
        """
        framework, settings = self._framework, self._settings
        local = [gradient for gradient in gradients if gradient.is_local]
        finite = are_finite(framework, local) if checks_overflow else True
        if finite is not True and weight is not None and weighing is Weighing.MEAN:
            finite = finite | (weight == 0)  # a mean over no items is NaN, and is dropped
        if self._ranks.size() == 1:
            return weight, finite
        shared = [gradient for gradient in gradients if not gradient.is_local]
        dense = [gradient for gradient in shared if gradient.rows is None and not self._is_lossy]
        slices = [gradient for gradient in shared if gradient.rows is not None]
        extras = {"which gradients exist": framework.vector([g.exists for g in shared])}
        if local and checks_overflow:
            extras["overflows"] = 1 - framework.tensor(finite, "float32")
        items = None  # by which the core weighs the dense gradients
        if weight is None:
            pass
        elif weighing is Weighing.MEAN and self._reducer.is_plain and not self._is_lossy:
            items = weight
        elif settings.compression is NoCompression:
            extras["weight"] = weight
        else:
            weight = self._send_ahead(gradients, weight, weighing)

        context = f"{self._purpose}{note}"
        needs_ranks = bool(local or slices) if settings.op is Average else "weight" in extras
        totals, ranks = self._reduce(dense, extras, context, needs_ranks, items, rider)
        if items is not None:
            weight = totals["items"]
            if local or slices:
                weigh(framework, local + slices, items / framework.where(weight > 0, weight, 1.0))
        if local and settings.op is Average and settings.scale_local_gradients:
            for gradient in filter(lambda each: each.values is not None, local):
                divisor = framework.tensor(ranks, framework.dtype(gradient.values))
                gradient.values = gradient.values / divisor
        if slices:
            how = {"context": context, "process_set": settings.process_set, "over_active": True}
            call = graph_calls.reduction(ALLREDUCE, f"sparse {_NAME}", settings.op, **how)
            sparse().gather(slices, call, ranks)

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

    def average(self, statistics: Mean | None, rider: Rider | None = None) -> None:
        """For what cannot travel with the gradients."""
        if (statistics or rider) and self._ranks.size() > 1:
            results = self._framework.collectives.allreduce(
                [*([statistics.sent] if statistics else ()), *self._answer_for(rider)],
                *("the replica" if rider else LABEL, Average),
                context=self._purpose,
                process_set=self._settings.process_set,
                over_active=True,
                probe=rider and rider.probe,
            )
            self._hear(rider, results)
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
        self, gradients: Sequence[Gradient], weight: Tensor, weighing: Weighing
    ) -> Tensor:
        """A compression would round a weight, and may not hold weighted sums."""
        total, ranks = self._total(weight)
        if weighing is Weighing.SUM:
            return total / ranks
        factor = ranks / self._framework.where(total > 0, total, 1.0)
        weigh(self._framework, gradients, factor * weight if weighing is Weighing.MEAN else factor)
        return self._framework.tensor(total > 0, "float32")

    def _reduce(
        self,
        dense: list[Gradient],
        extras: dict[str, Tensor],
        context: str,
        needs_ranks: bool,
        items: Tensor = None,
        rider: Rider | None = None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the reduced `extras` and "items", and on request how many ranks are active."""
        framework, settings = self._framework, self._settings
        fill_missing(framework, dense)
        wire, factor = self._reducer.wire, settings.gradient_predivide_factor
        if wire and factor != 1:  # these are flags, which must not be rounded to zero
            extras = {label: flags * factor for label, flags in extras.items()}
        statistics = rider and rider.statistics
        others = dict(extras)
        if statistics and not wire:  # sixteen bits would round them
            others[LABEL] = statistics.sent
        if items is not None:
            others["items"] = items
        if needs_ranks:
            others["ranks"] = framework.zeros((), "int32")
        *early, last = self._overlap.buckets(dense)
        if rider:
            rider.probe.gradients = len(last)

        def send(
            name: str, sent: dict[int, Tensor], beside: dict[str, Tensor], rider: Rider | None
        ) -> list[Tensor]:
            return framework.reduce_gradients(
                [*sent.values(), *beside.values(), *self._answer_for(rider)],
                [dense[key].variable for key in sent],
                *(name, settings.op, 1 / factor, factor),
                labels=[*(self._label_of(dense[key]) for key in sent), *beside],
                context=context,
                process_set=settings.process_set,
                wire=wire,
                over_active=True,
                weighted_tensors=None if items is None else len(sent),
                counts_active="ranks" in beside,
                probe=rider and rider.probe,
            )

        def allreduce(sent: dict[int, Tensor]) -> dict[int, Tensor]:
            done: dict[int, Tensor] = {}
            weight = {} if items is None else {"items": items}
            for number, keys in enumerate(early):
                bucket = {key: sent[key] for key in keys}
                results = send(f"{_NAME}, bucket {number}", bucket, weight, None)
                done.update(zip(keys, results, strict=False))
            results = send(_NAME, {key: sent[key] for key in last}, others, rider)
            self._hear(rider, results)
            others.update(zip(list(others), results[len(last) :], strict=True))
            done.update(zip(last, results, strict=False))
            return {key: done[key] for key in sent}

        results = self._reducer.reduce(dict(enumerate(g.values for g in dense)), allreduce)
        for gradient, result in zip(dense, results.values(), strict=True):
            gradient.values = result
        self.fill_buffers(dense)
        if statistics and not wire:
            statistics.assign(others[LABEL])
        else:
            self.average(statistics)
        return others, others.get("ranks")

    def _label_of(self, gradient: Gradient) -> str:
        if (label := self._labels.get(key := id(gradient.variable))) is None:
            label = self._labels[key] = label_of(gradient.variable)
        return label

    def _answer_for(self, rider: Rider | None) -> list[Tensor]:
        is_compiled = rider and rider.probe.is_compiled
        return [self._framework.zeros((), "int32")] if is_compiled else []

    def _hear(self, rider: Rider | None, results: list[Tensor]) -> None:
        if rider and rider.probe.is_compiled:
            rider.needs_repair.assign(results.pop() > 0)

    def _agree_on_sparse(self, gradients: Sequence[Gradient]) -> frozenset[int]:
        """Those that are sparse on some rank and dense on none. XLA takes dense ones only."""
        forms = [
            ABSENT if g.values is None else DENSE if g.rows is None else SPARSE for g in gradients
        ]
        if self._ranks.size() > 1:
            ranks = ActiveRanks(self._ranks.process_set, f"kinds of {_NAME}")
            forms, _ = agree_on_forms(ranks, forms, "")
        if SPARSE not in forms or sparse().is_compiling():
            return frozenset()
        pairs = zip(gradients, forms, strict=True)
        return frozenset(gradient.position for gradient, form in pairs if form == SPARSE)
