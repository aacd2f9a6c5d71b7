"""Gives every rank one rank's tensors, also inside nested states."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt import _core
from distopt.base.kinds import BROADCAST
from distopt.collectives import arguments
from distopt.torch.compiling import untraced
from distopt.torch.distributed import Transfer, runner_of, uses_torch_distributed
from distopt.torch.memory import dense_on_device, export, readable
from distopt.torch.tensors import check_tensor, write_back
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, root_in


@untraced
def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with those of `root_rank`: all of them or, on an error, none.

    `params` is `model.state_dict()`, which includes buffers, or `model.named_parameters()` or
    `model.parameters()`. `root_rank` is a rank of the whole job, also with a `process_set`.
    """
    entries: list[Any]
    if isinstance(params, Mapping):
        entries = sorted(params.items(), key=lambda entry: str(entry[0]))
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str | torch.nn.Module):
        entries = [
            entry if isinstance(entry, tuple) else (f"parameter {position}", entry)
            for position, entry in enumerate(params)
        ]
    else:
        raise TypeError(
            f"params must be a state_dict() or named_parameters(), not {type(params).__name__}."
        )
    labels, tensors = [str(name) for name, _ in entries], [tensor for _, tensor in entries]
    broadcast_tensors(tensors, labels, root_rank, "parameters", process_set)


def broadcast_tensors(
    tensors: list[Tensor],
    labels: Sequence[str],
    root_rank: int,
    name: str,
    process_set: ProcessSet,
    context: str = "",
) -> None:
    """In place, as one collective. Ranks must agree on `context` too."""
    group, root = group_of(process_set), root_in(process_set, root_rank)
    for tensor, label in zip(tensors, labels, strict=True):
        check_tensor(tensor, repr(label))
    # First where and as the tensors lie, which needs no copies if the ranks agree on that.
    for as_they_lie in (True, False):
        request: _core.Request
        if as_they_lie and uses_torch_distributed(tensors, process_set):
            if group.place.size == 1:
                return
            sent = list(map(dense_on_device, tensors))
            request = Transfer(BROADCAST, sent, None, name, root=root)
        else:
            sent = [readable(tensor, as_they_lie) for tensor in tensors]
            request = _core.Request(BROADCAST, export(sent), None, name, root=root)
        request.labels = list(map(arguments.check_name, labels))
        request.context, request.tentative = context, as_they_lie
        runner_of(request, process_set).run(request)
        if not request.declined:
            break
    if group.place.rank != root:
        write_back(tensors, sent)
