"""The lossy methods, as routines of a step. Their memory stays on the host, outside any graph."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from distopt.keras.frameworks.base import Framework, Tensor, Truth, Variable, widened
from distopt.keras.update.gradients import Gradient, Variables
from distopt.traced.routines import Routine
from distopt.training.active import Table
from distopt.training.diloco import Claim, OuterLoop
from distopt.training.lossy import LossyReducer


class ErrorFeedback:
    """Reduces the dense gradients that the exchange has left out."""

    def __init__(self, framework: Framework, reducer: LossyReducer) -> None:
        self._framework, self._routine = framework, Routine(functools.partial(_reduce, reducer))

    def reduce(self, gradients: Sequence[Gradient], counts: Truth) -> None:
        """Unless the update `counts`, the memory stays as it is."""
        framework = self._framework
        dense = [g for g in gradients if g.rows is None and not g.is_local]
        numbers = [counts, *(g.exists for g in dense)]
        sent = [
            framework.zeros(g.variable.shape, "float32")
            if g.values is None
            else framework.tensor(g.values, "float32")
            for g in dense
        ]
        positions = framework.tensor(np.array([g.position for g in dense], np.int32), "int32")
        results = framework.collectives.run_routine(
            self._routine, [positions, framework.vector(numbers), *sent]
        )
        for gradient, result in zip(dense, results[2:], strict=True):
            gradient.values = framework.tensor(result, framework.dtype(gradient.variable))


class OuterSteps:
    """DiLoCo's part in each update, skipped ones too."""

    def __init__(self, framework: Framework, variables: Variables, loop: OuterLoop) -> None:
        self._framework, self._variables = framework, variables
        self._lacks_anchor = Routine(functools.partial(_lacks_anchor, loop, Claim(), variables))
        self._count = Routine(functools.partial(_count, loop))
        self._anchor, self._step = (
            Routine(functools.partial(_by_position, each)) for each in (loop.anchor, loop.step)
        )

    def before_update(self, gradients: Sequence[Gradient]) -> None:
        self._if(self._lacks_anchor, [0, *self._trained(gradients)], self._anchor)

    def after_update(self, items: Tensor, gradients: Sequence[Gradient]) -> None:
        self._if(self._count, [items, *self._trained(gradients)], self._step)

    def _trained(self, gradients: Sequence[Gradient]) -> list[Truth]:
        exists = {gradient.position: gradient.exists for gradient in gradients}
        return [exists.get(position, False) for position in range(len(self._variables.all))]

    def _if(self, question: Routine, numbers: list[Tensor], routine: Routine) -> None:
        """The answer replaces the first number."""
        framework, run = self._framework, self._framework.collectives.run_routine
        shared = [g for g in self._variables.blank_gradients() if not g.is_local]
        weights: list[Variable] = [each.variable for each in shared]
        positions = np.array([each.position for each in shared], np.int32)

        def rewrite_weights() -> None:
            dtypes = list(map(framework.dtype, weights))
            sent = map(framework.tensor, map(framework.peek, weights), map(widened, dtypes))
            _, *results = run(routine, [framework.tensor(positions, "int32"), *sent])
            for weight, result, dtype in zip(weights, results, dtypes, strict=True):
                values = framework.tensor(result, dtype)
                # An outer step goes further than the workers did.
                constraint = routine is self._step and getattr(weight, "constraint", None)
                weight.assign(constraint(values) if constraint else values)

        asked = [framework.tensor(positions, "int32"), framework.vector(numbers)]
        framework.seldom(run(question, asked)[1][0] > 0, rewrite_weights, weights)


def _reduce(reducer: LossyReducer, arrays: list[Table]) -> None:
    positions, (counts, *exist), *gradients = arrays
    listed = zip(positions.tolist(), gradients, exist, strict=True)
    present = {position: gradient for position, gradient, exists in listed if exists}
    reducer.reduce_once(present, 1.0, bool(counts))


def _lacks_anchor(loop: OuterLoop, claim: Claim, variables: Variables, arrays: list[Table]) -> None:
    claim.renew(itertools.compress(variables.all, arrays[1][1:]))
    arrays[1][0] = any(map(loop.lacks_anchor, arrays[0].tolist()))


def _count(loop: OuterLoop, arrays: list[Table]) -> None:
    arrays[1][0] = loop.count(float(arrays[1][0]), arrays[1][1:])


def _by_position(work: Callable[[dict[int, Table]], None], arrays: list[Table]) -> None:
    work(dict(zip(arrays[0].tolist(), arrays[1:], strict=True)))
