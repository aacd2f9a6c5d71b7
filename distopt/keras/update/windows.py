"""The passes between two updates.

A window takes each pass's gradients. When it is full it calls `close` with their sum, and with the
weight by which to divide it. `close` then calls either `apply` or `drop`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from distopt.keras.frameworks.base import Tensor, Truth, Variable, widened
from distopt.keras.settings import Settings
from distopt.keras.update.exchange import Exchange, Weighing, sparse
from distopt.keras.update.family import Family
from distopt.keras.update.gradients import Gradient, fill_missing, multiply, weigh
from distopt.training.active import Table

Close = Callable[[list[Gradient], Tensor, str], None]
Apply = Callable[[list[Gradient]], None]
State = Callable[[], list[Variable]]
Scale = Callable[[], Tensor]  # what the gradients are multiplied by at present, if anything


class Window:
    """A single pass."""

    length = 1
    takes_weights = True
    weighing = Weighing.MEAN
    divides = False  # by the weight, which makes a mean of a sum

    def __init__(self, family: Family) -> None:
        self._family, self._framework = family, family.framework

    def extend(self, variables: Sequence[Variable]) -> None:
        pass

    def cells(self) -> list[Variable]:
        """State that the optimizer itself does not hold."""
        return []

    def sums(self) -> list[Variable]:
        """State that the optimizer holds, but that is each rank's own."""
        return []

    def add(
        self, gradients: list[Gradient], weight: Tensor, close: Close, apply: Apply, state: State
    ) -> None:
        close(gradients, weight, "")

    def has_passes(self) -> Truth:
        return False

    def passes(self) -> int:
        """How many it holds. Not for a graph."""
        return 0

    def set_passes(self, passes: int) -> None:
        """Where the optimizer does not count them itself. The sums stay as they are."""

    def export(self) -> dict[str, Table]:
        """What it holds, with `sum_<position>` for each variable. Not for a graph."""
        sums = {f"sum_{i}": self._array_of(total) for i, total in enumerate(self._all_sums())}
        return {"passes": np.array(self.passes()), **sums}

    def fits(self, arrays: Mapping[str, Table]) -> bool:
        own = self.export()
        names = {name for name in [*own, *arrays] if name in own or name.startswith("sum_")}
        required = {name for name in names if not name.startswith("rows_")}
        return required <= own.keys() & arrays.keys() and all(
            own[name].shape == arrays[name].shape for name in names & arrays.keys()
        )

    def restore(self, arrays: Mapping[str, Table]) -> None:
        for i, total in enumerate(self._all_sums()):
            total.assign(self._framework.tensor(arrays[f"sum_{i}"], self._framework.dtype(total)))

    def clear(self, keeps_count: bool = False) -> None:
        """With `keeps_count`, a count of passes that the optimizer itself holds stays."""
        framework = self._framework
        for cell in self.cells() + self.sums():
            cell.assign(framework.zeros_like(cell))

    def flush(self, blank: list[Gradient], close: Close) -> None:
        pass

    def apply(self, gradients: list[Gradient], apply: Apply) -> None:
        apply(gradients)

    def drop(self, is_counted: bool) -> None:
        if is_counted:
            self._family.count(1)

    def _all_sums(self) -> list[Variable]:
        return self.sums()

    def _array_of(self, variable: Variable) -> Table:
        framework = self._framework
        values = framework.tensor(framework.read(variable), widened(framework.dtype(variable)))
        return np.asarray(framework.to_array(values))

    def _note(self, passes: Tensor) -> str:
        """Where `iterations` counts passes, ranks that have made different numbers must fail."""
        return "" if self._framework.is_traced(passes) else f", flushed after {int(passes)} passes"


class Accumulation(Window):
    """`accumulate=`: the optimizer sees nothing of the passes."""

    weighing, divides = Weighing.WEIGHTED_SUM, True

    def __init__(self, family: Family, length: int, exchange: Exchange, scale: Scale) -> None:
        """The sums are kept without the loss `scale`, which a load or a merge may replace."""
        super().__init__(family)
        self._scale = scale
        self.length = length
        self._exchange = exchange
        self._passes = self._framework.cell("passes", (), "int32")
        self._weight = self._framework.cell("weight", (), "float32")
        self._totals: list[Variable] = []
        self._seen: list[Variable] = []  # a vector for each group of variables that was added
        self._touched: dict[int, Variable] = {}  # the rows of sparse gradients
        self._restored_rows: Mapping[str, Table] | None = None  # until those have their cells

    def extend(self, variables: Sequence[Variable]) -> None:
        framework = self._framework
        for variable in variables:
            dtype = widened(framework.dtype(variable))
            name = f"accumulator_{len(self._totals)}"
            self._totals.append(framework.cell(name, tuple(variable.shape), dtype))
        name = f"gradients_seen_{len(self._seen)}"
        self._seen.append(framework.cell(name, (len(variables),), "int32"))

    def cells(self) -> list[Variable]:
        return [self._passes, self._weight, *self._seen, *self._totals, *self._touched.values()]

    def add(
        self, gradients: list[Gradient], weight: Tensor, close: Close, apply: Apply, state: State
    ) -> None:
        framework = self._framework
        for gradient in self._weighted(gradients, weight):
            self._accumulate(gradient)
        exists = np.array([gradient.exists for gradient in gradients], np.int32)
        for seen in self._seen:
            framework.add_to(seen, framework.tensor(exists[: seen.shape[0]], "int32"))
            exists = exists[seen.shape[0] :]
        framework.add_to(self._weight, framework.tensor(1 if weight is None else weight, "float32"))
        framework.add_to(self._passes, framework.tensor(1, "int32"))
        framework.cond(
            framework.read(self._passes) >= self.length,
            lambda: close(*self._take(gradients), ""),
            self._wait,
            state,
        )

    def has_passes(self) -> Truth:
        return self._framework.read(self._passes) > 0

    def passes(self) -> int:
        return int(self._framework.read(self._passes))

    def set_passes(self, passes: int) -> None:
        self._passes.assign(passes)

    def export(self) -> dict[str, Table]:
        rows = {f"rows_{i}": self._array_of(cell) for i, cell in self._touched.items()}
        seen = np.concatenate([np.zeros(0, np.int32), *map(self._array_of, self._seen)])
        arrays = {"weight": self._array_of(self._weight), "seen": np.minimum(seen, 1)}
        return super().export() | dict(self._restored_rows or {}) | rows | arrays

    def restore(self, arrays: Mapping[str, Table]) -> None:
        super().restore(arrays)
        framework, seen = self._framework, arrays["seen"]
        self.set_passes(int(arrays["passes"]))
        self._weight.assign(float(arrays["weight"]))
        for cell in self._seen:
            cell.assign(framework.tensor(seen[: cell.shape[0]], "int32"))
            seen = seen[cell.shape[0] :]
        self._restored_rows = {k: v for k, v in arrays.items() if k.startswith("rows_")}
        for position in self._touched:
            self._restore_rows(position)
        if self._touched:
            self._restored_rows = None

    def clear(self, keeps_count: bool = False) -> None:
        super().clear()
        self._restored_rows = None

    def flush(self, blank: list[Gradient], close: Close) -> None:
        close(*self._take(blank), "")

    def _weighted(self, gradients: list[Gradient], weight: Tensor) -> list[Gradient]:
        if (scale := self._scale()) is not None:
            weight = self._framework.tensor((1 if weight is None else weight) / scale, "float32")
        if weight is not None:
            dense = [gradient for gradient in gradients if gradient.values is not None]
            for gradient in dense:
                dtype = widened(self._framework.dtype(gradient.values))
                gradient.values = self._framework.tensor(gradient.values, dtype)
            weigh(self._framework, dense, weight)
        return gradients

    def _wait(self) -> None:
        pass

    def _all_sums(self) -> list[Variable]:
        return self._totals

    def _restore_rows(self, position: int) -> None:
        """A window that was saved with dense gradients has touched all rows."""
        if self._restored_rows is not None:
            cell, rows = self._touched[position], self._restored_rows.get(f"rows_{position}")
            is_known = rows is not None and rows.shape == tuple(cell.shape)
            with self._framework.outside_graph():
                cell.assign(np.asarray(rows if is_known else np.ones(cell.shape), np.int32))

    def _accumulate(self, gradient: Gradient) -> None:
        framework, position = self._framework, gradient.position
        total = self._totals[position]
        if position in self._exchange.sparse_positions and position not in self._touched:
            self._touched[position] = framework.cell("rows_seen", (total.shape[0],), "int32")
            self._restore_rows(position)
        if gradient.exists:
            values = framework.tensor(gradient.values, framework.dtype(total))
            if position in self._touched:
                sparse().accumulate(gradient, values, total, self._touched[position])
            else:
                framework.add_to(total, values)

    def _take(self, last: list[Gradient]) -> tuple[list[Gradient], Tensor]:
        """Empties the window."""
        framework = self._framework
        places = []
        for cell in self._seen:
            vector = framework.truths(framework.read(cell) > 0)
            places += [(vector, i) for i in range(cell.shape[0])]
        sums = []
        for gradient, total, (seen, i) in zip(last, self._totals, places, strict=True):
            exists = gradient.exists or seen[i]
            where = (gradient.variable, gradient.position, gradient.is_local)
            sums.append(Gradient(*where, framework.peek(total), None, exists))
        for position, touched in self._touched.items():
            sparse().keep_touched_rows(sums[position], touched)
        if (scale := self._scale()) is not None:
            multiply(framework, sums, scale)
        weight = framework.peek(self._weight)
        self.clear()
        return sums, weight


class CountedPasses(Accumulation):
    """`backward_passes_per_step=`: `iterations` counts every pass."""

    takes_weights, weighing = False, Weighing.SUM

    def __init__(
        self, family: Family, settings: Settings, exchange: Exchange, scale: Scale
    ) -> None:
        super().__init__(family, settings.backward_passes_per_step, exchange, scale)
        self.divides = settings.average_aggregated_gradients

    def flush(self, blank: list[Gradient], close: Close) -> None:
        note = self._note(self._framework.read(self._passes))
        self._family.count(-1)  # the last pass is counted when the window closes
        close(*self._take(blank), note)

    def drop(self, is_counted: bool) -> None:
        self._family.count(1)

    def _wait(self) -> None:
        self._family.count(1)


class KerasAccumulation(Window):
    """Keras 3's `gradient_accumulation_steps`: the optimizer sums the passes itself.

    For the last one, its sums are taken out, exchanged, and given back as that pass's gradient.
    """

    takes_weights, weighing, divides = False, Weighing.SUM, True

    def __init__(self, family: Family, length: int) -> None:
        super().__init__(family)
        self.length = length

    def sums(self) -> list[Variable]:
        return list(getattr(self._family.optimizer, "_accumulated_gradients", ()))

    def add(
        self, gradients: list[Gradient], weight: Tensor, close: Close, apply: Apply, state: State
    ) -> None:
        framework = self._framework
        fill_missing(framework, gradients)

        def finish() -> None:
            close(self._take(gradients), framework.tensor(self.length, "float32"), "")

        def wait() -> None:
            apply(
                [Gradient(g.variable, g.position, False, g.values, None, True) for g in gradients]
            )

        framework.cond(self._passes() == self.length - 1, finish, wait, state)

    def has_passes(self) -> Truth:
        return self._passes() > 0

    def passes(self) -> int:
        return int(self._passes())

    def restore(self, arrays: Mapping[str, Table]) -> None:
        super().restore(arrays)
        self._family.count(int(arrays["passes"]) - self.passes())

    def clear(self, keeps_count: bool = False) -> None:
        super().clear()
        if not keeps_count:
            self.drop(is_counted=False)

    def flush(self, blank: list[Gradient], close: Close) -> None:
        framework, passes = self._framework, self._passes()
        sums = self._take(blank)
        for gradient in sums:  # Keras keeps no record of the gradients that it has seen
            exists = framework.any(gradient.values != 0)
            gradient.exists = exists if framework.is_traced(exists) else bool(exists)
        self._family.count(self.length - 1 - passes)
        close(sums, framework.tensor(passes, "float32"), self._note(passes))

    def apply(self, gradients: list[Gradient], apply: Apply) -> None:
        multiply(self._framework, gradients, self.length)  # which Keras divides by
        apply(gradients)

    def drop(self, is_counted: bool) -> None:
        self._family.count(-self._passes())

    def _passes(self) -> Any:
        return self._framework.read(self._family.counters()[0]) % self.length

    def _take(self, last: list[Gradient]) -> list[Gradient]:
        framework, sums = self._framework, []
        for gradient, total in zip(last, self.sums(), strict=True):
            values = framework.read(total)
            values = values if gradient.values is None else values + gradient.values
            where = (gradient.variable, gradient.position, gradient.is_local)
            sums.append(Gradient(*where, values, None, gradient.exists))
            total.assign(framework.zeros_like(total))
        return sums


def window_for(family: Family, settings: Settings, exchange: Exchange, scale: Scale) -> Window:
    if steps := family.own_window():
        if max(settings.accumulate, settings.backward_passes_per_step) > 1:
            raise ValueError(
                f"The optimizer already has gradient_accumulation_steps={steps}. Remove that, or "
                "accumulate and backward_passes_per_step."
            )
        return KerasAccumulation(family, steps)
    if settings.accumulate > 1:
        return Accumulation(family, settings.accumulate, exchange, scale)
    if settings.backward_passes_per_step > 1:
        return CountedPasses(family, settings, exchange, scale)
    return Window(family)
