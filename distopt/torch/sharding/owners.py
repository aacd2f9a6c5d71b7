"""The layout for any optimizer: each tensor has one owner, which runs the optimizer's own step."""

import contextlib
import heapq
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.collectives.objects import allgather_object
from distopt.torch.distributed import Transfer, uses_torch_distributed
from distopt.torch.gradients.snapshot import Gradients
from distopt.torch.nested_state import broadcast_state
from distopt.torch.optimizer_tensors import compute_params_of
from distopt.torch.sharding.layout import Layout, State, Step
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet

_SHARED = "sharded parameters"


class Owners(Layout):
    def __init__(self, optimizer: Any, process_set: ProcessSet) -> None:
        super().__init__(optimizer, process_set)
        self._owners = _balance(self.params, compute_params_of(optimizer), self.size)
        computes = map(id, compute_params_of(optimizer))
        self._owner_by_id = dict(zip(computes, self._owners, strict=True))
        for param, owner in zip(self.params, self._owners, strict=True):
            if owner != self.rank:
                optimizer.state.pop(param, None)

    def own_part(self, position: int, gradient: Tensor) -> Tensor | None:
        return gradient if self._owners[position] == self.rank else None

    def reduce_only(self, request: _core.Request, gradients: Gradients) -> None:
        if isinstance(request, Transfer):
            request.owners = self._owners
        else:
            _core.shard_reduce(request, self._owners)

    def scatter(self, request: _core.Request, params: list[Tensor]) -> str:
        owners = [self._owner_by_id.get(id(param), 0) for param in params]
        _core.shard_reduce(request, owners)
        return f"to the ranks {owners}"

    def update(self, optimizer: Any, step: Step) -> Any:
        """Runs `step` while the groups hold this rank's parameters only, and shares the results."""
        own = {id(self.params[position]) for position in self._positions_of(self.rank)}
        try:
            with holding_only(optimizer, own):
                result = step()
        except Exception as error:
            self._agree_on(repr(error))
            raise
        if failure := self._agree_on(None):
            raise DistoptError(failure)
        # Some optimizers move a parameter that has no gradient, but none moves a frozen one.
        is_live = [h.requires_grad or h.grad is not None for h in compute_params_of(optimizer)]
        written = [(param, copy) for param, (copy, _) in zip(self.params, self.extras, strict=True)]
        self._share([pair if live else () for pair, live in zip(written, is_live, strict=True)])
        return result

    def whole_state(self, optimizer: Any) -> State:
        state: State = {}
        for owner, root_rank in enumerate(self.process_set.ranks):
            positions = self._positions_of(owner)
            kept = {i: optimizer.state.get(self.params[i]) for i in positions}
            for position, entry in broadcast_state(kept, root_rank, self.process_set).items():
                if entry is not None:
                    param = self.params[position]
                    state[param] = {key: _beside(param, value) for key, value in entry.items()}
        others = {key: entry for key, entry in optimizer.state.items() if key not in state}
        return {**others, **{param: state[param] for param in self.params if param in state}}

    def gather_averages(self) -> None:
        self._share([(average,) for _, average in self.extras])

    def _positions_of(self, rank: int) -> list[int]:
        return [position for position, owner in enumerate(self._owners) if owner == rank]

    def _agree_on(self, error: str | None) -> str | None:
        errors = allgather_object(error, "the sharded step's outcome", self.process_set)
        by_rank = zip(self.process_set.ranks, errors, strict=True)
        failures = (f"The optimizer failed on rank {r}: {e}" for r, e in by_rank if e)
        return next(failures, None)

    def _share(self, by_position: list[tuple[Tensor | None, ...]]) -> None:
        owned = zip(self._owners, by_position, strict=True)
        pairs = [(owner, each) for owner, tensors in owned for each in tensors if each is not None]
        if uses_torch_distributed(tensors := [each for _, each in pairs], self.process_set):
            call = requests.broadcast(
                tensors, True, self.process_set.ranks[0], _SHARED, self.process_set
            )
            cast(Transfer, call.request).owners = [owner for owner, _ in pairs]
            call.run()
            return
        for owner, root_rank in enumerate(self.process_set.ranks):
            sent = [
                (f"parameter {position}", tensor)
                for position in self._positions_of(owner)
                for tensor in by_position[position]
                if tensor is not None
            ]
            labels, tensors = [label for label, _ in sent], [tensor for _, tensor in sent]
            broadcast_tensors(tensors, labels, root_rank, _SHARED, self.process_set)


@contextlib.contextmanager
def holding_only(optimizer: Any, ids: set[int]) -> Iterator[None]:
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, params in groups:
            group["params"] = [param for param in params if id(param) in ids]
        yield
    finally:
        for group, params in groups:
            group["params"] = params


def _balance(params: list[Tensor], computes: list[Tensor], size: int) -> list[int]:
    """Largest first, to the rank with the least. Frozen ones have no state yet, and come last."""
    owners, loads = [0] * len(params), [(0, rank) for rank in range(size)]
    order = sorted(
        range(len(params)), key=lambda i: (not computes[i].requires_grad, -params[i].nbytes)
    )
    by_address: dict[int, int] = {}  # parameters that are tied through .data stay together
    for position in order:
        address = params[position].data_ptr()
        if address not in by_address:
            load, by_address[address] = loads[0]
            heapq.heapreplace(loads, (load + params[position].nbytes, by_address[address]))
        owners[position] = by_address[address]
    return owners


def _beside(param: Tensor, value: Any) -> Any:
    """State arrives on the CPU or the current GPU, in its owner's layout."""
    if type(value) is not Tensor or value.is_sparse or value.dim() == 0:
        return value
    if value.shape == param.shape and value.stride() != param.stride():
        return torch.empty_like(param, dtype=value.dtype).copy_(value)
    return value.to(param.device)
