"""`DistributedOptimizer` for PyTorch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.arguments import Average, ReduceOp, check_integer, check_op, check_real
from distopt.collectives.compression import Compressor, NoCompression, check_compression
from distopt.torch.gradients.exchange import Rule
from distopt.torch.gradients.schedule import Member
from distopt.torch.state import broadcast_optimizer_state, broadcast_tensors
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet, global_process_set, group_of


class DistributedOptimizer(Optimizer):
    """Makes an optimizer data-parallel, and returns it.

    It stays the same object, and an instance of its own class, so its state, schedulers and hooks
    carry on. When the last backward pass of a step returns, every `p.grad` is already reduced.

    >>> optimizer = DistributedOptimizer(torch.optim.AdamW(model.parameters()))
    >>> loss_of(batch).backward()
    >>> optimizer.step()

    Args:
        optimizer: Any `torch.optim.Optimizer`.
        named_parameters: `model.named_parameters()`, for the names in error messages.
        compression: How gradients travel, such as `Compression.bf16`.
        backward_passes_per_step: The passes that are summed on each rank before one exchange.
        op: How the ranks' gradients are combined.
        gradient_predivide_factor: With `Average`, divides before the sum and multiplies after it.
        num_groups, groups: Accepted for Horovod's sake. Gradients always travel as one group.
        sparse_as_dense: Allows sparse gradients, by sending them as dense tensors.
        process_set: The ranks that train together.
        broadcast: Gives every rank the parameters and state of rank 0, now and for parameter groups
            that are added later. All ranks must then wrap at the same point.
    """

    _window: Member
    _broadcasts: bool
    _patched_step: Callable[..., Any] | None

    def __new__(
        cls,
        optimizer: Optimizer,
        named_parameters: Iterable[tuple[str, Tensor]] | None = None,
        compression: Compressor = NoCompression,
        backward_passes_per_step: int = 1,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[Tensor]] | None = None,
        sparse_as_dense: bool = False,
        process_set: ProcessSet = global_process_set,
        *,
        broadcast: bool = True,
    ) -> DistributedOptimizer:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("optimizer is already a DistributedOptimizer; wrap it only once.")
        rule = _check_rule(op, gradient_predivide_factor, compression, sparse_as_dense, process_set)
        passes = check_integer("backward_passes_per_step", backward_passes_per_step, 1)
        _check_groups(num_groups, groups)
        names = _check_names(named_parameters, optimizer)
        if broadcast:
            _broadcast_params(optimizer.param_groups, names, process_set, optimizer)
            broadcast_optimizer_state(optimizer, 0, process_set=process_set)
        return _convert(optimizer, names, rule, passes, broadcast, is_copy=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has returned an optimizer that is complete."""

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Exchanges the gradients if that has not happened yet, and updates the parameters.

        A closure's gradients and loss are reduced each time that the optimizer calls it.
        """
        if callable(closure):
            args = (functools.partial(self._evaluate, closure), *args)
        else:
            self._synchronize(in_step=True)
            args = (closure, *args) if closure is not None or args else ()
        self._opt_called = True  # for schedulers
        result = (self._patched_step or super().step)(*args, **kwargs)
        self._end_update()
        return result

    # The optimizer's own step already runs the step hooks, and schedulers need not patch this one.
    step.hooked = True  # type: ignore[attr-defined]
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def synchronize(self) -> None:
        """Exchanges the gradients now, if that has not happened yet.

        Call it before you edit gradients after fewer than `backward_passes_per_step` passes.
        """
        self._synchronize(in_step=False)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside are not counted, and never communicate."""
        counted, self._window.counts_passes = self._window.counts_passes, False
        try:
            yield
        finally:
            self._window.counts_passes = counted

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Accepted for Horovod's sake: `step()` never repeats an exchange anyway."""
        return contextlib.nullcontext()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        self._window.refresh()
        self._window.clear()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With `broadcast=True`, all ranks call this, and get the new parameters of rank 0."""
        super().add_param_group(param_group)
        try:
            if self._broadcasts:
                window = self._window
                _broadcast_params(
                    self.param_groups[-1:], window.names, window.rule.process_set, self
                )
        except Exception:
            self.param_groups.pop()
            raise
        self._window.refresh()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle stays distributed. Making one never communicates."""
        window = self._window
        params = (param for group in self.param_groups for param in group["params"])
        settings = {
            "named_parameters": [(window.names[id(p)], p) for p in params if id(p) in window.names],
            "compression": window.rule.compression,
            "backward_passes_per_step": window.passes_per_step,
            "op": window.rule.op.name,
            "gradient_predivide_factor": window.rule.predivide,
            "sparse_as_dense": window.rule.sparse_as_dense,
            "broadcast": self._broadcasts,
        }
        return restore, (type(self).__bases__[1], self.__getstate__(), settings)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _synchronize(self, in_step: bool) -> None:
        self._window.synchronize(in_step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end_update(self) -> None:
        self._window.end_update()

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._synchronize(in_step=True)
        if loss is None:
            return None
        # A line search branches on the loss, so every rank must see the one that fits the gradient.
        is_tensor = isinstance(loss, Tensor)
        value = loss.detach() if is_tensor else torch.tensor(float(loss), dtype=torch.float64)
        rule = self._window.rule
        [total] = requests.allreduce([value], False, "loss", rule.op, 1, 1, rule.process_set).run()
        return total if is_tensor else total.item()


def restore(
    plain_class: type[Optimizer], state: dict[str, Any], settings: dict[str, Any]
) -> DistributedOptimizer:
    """Pickles name this function and its arguments, so both must stay as they are."""
    optimizer = plain_class.__new__(plain_class)
    optimizer.__setstate__(state)
    rule = Rule(
        ReduceOp[settings["op"]],
        settings["gradient_predivide_factor"],
        settings["compression"],
        settings["sparse_as_dense"],
        global_process_set,
    )
    names = {id(param): name for name, param in settings["named_parameters"]}
    passes = settings["backward_passes_per_step"]
    return _convert(optimizer, names, rule, passes, settings["broadcast"], is_copy=True)


def _convert(
    optimizer: Any, names: dict[int, str], rule: Rule, passes: int, broadcast: bool, is_copy: bool
) -> DistributedOptimizer:
    optimizer._window = Member(optimizer, names, rule, passes, is_copy)
    optimizer._broadcasts = broadcast
    # A scheduler replaces `step` on the instance, where it would hide the new class's.
    optimizer._patched_step = optimizer.__dict__.pop("step", None)
    optimizer.__class__ = _distributed_class(optimizer.__class__)
    converted: DistributedOptimizer = optimizer
    return converted


@functools.cache
def _distributed_class(plain_class: type) -> type:
    return type(plain_class.__name__, (DistributedOptimizer, plain_class), {})


def _broadcast_params(
    groups: list[dict[str, Any]], names: dict[int, str], process_set: ProcessSet, owner: Optimizer
) -> None:
    params = [param for group in groups for param in group["params"]]
    labels = [names.get(id(param), f"parameter {i}") for i, param in enumerate(params)]
    sizes = [len(group["params"]) for group in owner.param_groups]
    context = f"{type(owner).__name__} with groups of {sizes} parameters"
    broadcast_tensors(params, labels, 0, "parameters", process_set, context)


def _check_rule(
    op: Any, predivide: Any, compression: Any, sparse_as_dense: bool, process_set: ProcessSet
) -> Rule:
    op, predivide = check_op(op), check_real("gradient_predivide_factor", predivide)
    if not (0 < predivide < math.inf and 1 / predivide < math.inf):
        raise ValueError(f"gradient_predivide_factor must be positive and finite, not {predivide}.")
    if predivide != 1 and op is not Average:
        raise ValueError(f"gradient_predivide_factor needs op=Average, not op={op.name}.")
    group_of(process_set)
    return Rule(op, predivide, check_compression(compression), bool(sparse_as_dense), process_set)


def _check_groups(num_groups: Any, groups: Any) -> None:
    check_integer("num_groups", num_groups, 0)
    if groups is not None and not isinstance(groups, list):
        check_integer("groups, unless it is a list of lists of parameters,", groups, 0)


def _check_names(named_parameters: Any, optimizer: Optimizer) -> dict[int, str]:
    """The names of the optimizer's parameters, by `id`."""
    if named_parameters is None:
        return {
            id(param): name
            for group in optimizer.param_groups
            for name, param in zip(group.get("param_names", ()), group["params"], strict=False)
        }
    pairs: list[Any] = list(named_parameters) if isinstance(named_parameters, Iterable) else [None]
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must yield (name, parameter) pairs, as model.named_parameters() does."
        )
    if repeated := [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]:
        raise ValueError(
            f"named_parameters has the name {repeated[0]!r} more than once. Give each model's "
            "names a prefix, as in model.named_parameters(prefix='encoder')."
        )
    names = {id(param): str(name) for name, param in pairs}
    for number, group in enumerate(optimizer.param_groups):
        for position, param in enumerate(group["params"]):
            if id(param) not in names:
                raise ValueError(
                    f"named_parameters lacks parameter {position} of the optimizer's group "
                    f"{number}. Name all of them, or leave named_parameters out."
                )
    return names
