"""The collectives' gradients.

Each is the gradient of the sum of all ranks' losses with respect to this rank's input. That is
what makes training exact once the optimizer has averaged over ranks. The backward pass is itself a
collective, so every rank must run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.collectives import differentiable
from distopt.collectives.adasum import adasum_of
from distopt.collectives.arguments import Adasum, Average, Max, Min, Product, ReduceOp, Sum
from distopt.collectives.blocking import Blocking, without_counts
from distopt.world.process_sets import ProcessSet, root_in

Forward = Callable[[list[Tensor]], list[Tensor]]
# From the gradients of the floating-point results, their positions, and a way to the inputs.
Backward = Callable[[list[Tensor], list[int], Sequence[Tensor]], list[Tensor]]

_NONLINEAR: dict[ReduceOp, Callable[..., Tensor]] = {
    Min: torch.amin,
    Max: torch.amax,
    Product: torch.prod,
    Adasum: lambda stack, dim: adasum_of(
        list(stack.double().unbind(dim)), torch.sum, torch.where
    ).to(stack.dtype),
}


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Forward, backward: Backward, needs_inputs: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.run_backward, ctx.needs_inputs = backward, needs_inputs
        # Not those that require a gradient, in which ranks may differ.
        ctx.positions = [
            i for i, t in enumerate(tensors) if t.is_floating_point() or t.is_complex()
        ]
        if needs_inputs:
            ctx.save_for_backward(*tensors)
        return tuple(run(list(tensors)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        chosen = [gradients[i] for i in ctx.positions]
        # Asking for saved tensors, even for none, would forbid one backward pass for each result.
        inputs = ctx.saved_tensors if ctx.needs_inputs else ()
        results = ctx.run_backward(chosen, ctx.positions, inputs)
        by_position = dict(zip(ctx.positions, results, strict=True))
        return (None, None, None, *map(by_position.get, range(len(gradients))))


def _apply(
    tensors: list[Tensor], run: Forward, backward: Backward, needs_inputs: bool = False
) -> list[Tensor]:
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
        differentiable.note()
        return list(_Collective.apply(run, backward, needs_inputs, *tensors))  # type: ignore[no-untyped-call]
    return run(tensors)


def _gradient_name(name: str | None) -> str | None:
    return f"{name}.grad" if name else None


class Differentiable(Blocking[Tensor]):
    def _allreduce(
        self, tensors: list[Tensor], *details: Any, wire: str | None = None
    ) -> list[Tensor]:
        name, op, prescale, postscale, process_set = details

        def backward(grads: list[Tensor], at: list[int], inputs: Sequence[Tensor]) -> list[Tensor]:
            total_op = Average if op is Average else Sum
            totals = self._allreduce(
                grads, _gradient_name(name), total_op, prescale, postscale, process_set, wire=wire
            )
            return self._through_op(totals, at, inputs, *details)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            return self._requests.allreduce(inputs, False, *details, wire=wire).run()

        return _apply(tensors, run, backward, op in _NONLINEAR)

    def _reducescatter(
        self, tensors: list[Tensor], *details: Any, wire: str | None = None
    ) -> list[Tensor]:
        name, op, prescale, postscale, process_set = details

        def backward(grads: list[Tensor], at: list[int], inputs: Sequence[Tensor]) -> list[Tensor]:
            factor = prescale * postscale / (process_set.size() if op is Average else 1)
            wholes = self._allgather(grads, _gradient_name(name), process_set)
            return self._through_op([whole * factor for whole in wholes], at, inputs, *details)

        def run(inputs: list[Tensor]) -> list[Tensor]:
            return without_counts(self._requests.reducescatter(inputs, *details, wire=wire).run())

        return _apply(tensors, run, backward, op in _NONLINEAR)

    def _through_op(
        self,
        totals: list[Tensor],
        positions: list[int],
        inputs: Sequence[Tensor],
        name: str | None,
        op: ReduceOp,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
    ) -> list[Tensor]:
        """Takes gradients, already multiplied by both factors, through an op that is not linear."""
        if op not in _NONLINEAR:
            return totals
        own = [(inputs[i] * prescale).unsqueeze(0) for i in positions]
        stacks = self._allgather(own, _gradient_name(name), process_set)
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            stacks = [stack if stack.requires_grad else stack.requires_grad_() for stack in stacks]
            results = [_NONLINEAR[op](stack, 0) for stack in stacks]
        by_rank = torch.autograd.grad(results, stacks, totals, create_graph=higher_order)
        return [gradient[process_set.rank()] for gradient in by_rank]

    def _broadcast(self, tensor: Tensor, *details: Any) -> Tensor:
        root_rank, name, process_set = details

        def backward(grads: list[Tensor], *_: Any) -> list[Tensor]:
            [total] = self._allreduce(grads, _gradient_name(name), Sum, 1.0, 1.0, process_set)
            # Not zeros_like: a second derivative needs the collective in every rank's graph.
            is_root = process_set.rank() == root_in(process_set, root_rank)
            return [torch.where(total.new_full((), is_root, dtype=torch.bool), total, 0)]

        def run(inputs: list[Tensor]) -> list[Tensor]:
            return self._requests.broadcast(inputs, False, *details).run()

        return _apply([tensor], run, backward)[0]

    def _allgather(self, tensors: list[Tensor], *details: Any) -> list[Tensor]:
        name, process_set = details
        own_rows: list[int | slice] = []

        def backward(grads: list[Tensor], at: list[int], _: Any) -> list[Tensor]:
            totals = self._allreduce(grads, _gradient_name(name), Sum, 1.0, 1.0, process_set)
            return [total[own_rows[i]] for total, i in zip(totals, at, strict=True)]

        def run(inputs: list[Tensor]) -> list[Tensor]:
            results = self._requests.allgather(inputs, *details).run()
            for tensor, (_, counts) in zip(inputs, results, strict=True):
                first = sum(counts[: process_set.rank()])
                own_rows.append(slice(first, first + len(tensor)) if tensor.dim() else first)
            return without_counts(results)

        return _apply(tensors, run, backward)

    def _alltoall(self, tensor: Tensor, *details: Any) -> tuple[Tensor, list[int]]:
        _, name, process_set = details
        received: list[int] = []

        def backward(grads: list[Tensor], *_: Any) -> list[Tensor]:
            return [self._alltoall(grads[0], received, _gradient_name(name), process_set)[0]]

        def run(inputs: list[Tensor]) -> list[Tensor]:
            [(result, received[:])] = self._requests.alltoall(inputs[0], *details).run()
            return [result]

        return _apply([tensor], run, backward)[0], received
