"""What a channel's thread asks of the core, on behalf of a transfer that ranks have agreed on."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from distopt import _core
from distopt.base.kinds import ALLREDUCE, ALLTOALL, BROADCAST
from distopt.torch.distributed.transfer import Transfer
from distopt.torch.memory import export, row_major_copy
from distopt.world import objects
from distopt.world.group import Group


def allgather_object(group: Group, own: Any) -> list[Any]:
    run = functools.partial(_run, group)
    return objects.allgather(group, own, "setting up torch.distributed", run)


def carry(group: Group, transfer: Transfer, chosen: Sequence[int]) -> None:
    """Sends the chosen ones of a transfer's tensors through the host's memory."""
    if transfer.kind != BROADCAST or not transfer.owners:
        return _carry(group, transfer, chosen, transfer.root)
    for owner in sorted(set(transfer.owners)):
        _carry(group, transfer, [i for i in chosen if transfer.owner_of(i) == owner], owner)


def _carry(group: Group, transfer: Transfer, chosen: Sequence[int], root: int) -> None:
    copies = [row_major_copy(transfer.inputs[i]) for i in chosen]
    name = f"{transfer.name} (through the host)".lstrip()
    details = transfer.op, transfer.prescale, transfer.postscale, root
    request = _core.Request(transfer.kind, export(copies), None, name, *details)
    request.sums, request.weighted = transfer.own_sums, transfer.weighted
    request.wire, request.over_active = transfer.wire, transfer.over_active
    if transfer.kind == ALLTOALL:
        request.splits = transfer.splits
    _run(group, request)

    if transfer.kind in (ALLREDUCE, BROADCAST):
        for i, result in zip(chosen, copies, strict=True):
            transfer.outputs[i].copy_(result)
        return
    transfer.allocate(request, group.place.rank)
    for i, (data, _) in zip(chosen, request.results(), strict=True):
        if data.size:
            transfer.outputs[i].view(-1).view(torch.uint8).copy_(torch.from_numpy(data))


def _run(group: Group, request: _core.Request) -> None:
    """Not `engine.run`: this thread's wait does not mean that the rank's program is blocked."""
    completions = _core.Completions()
    completions.expect(request, 0)
    _core.follow_up(request)
    group.engine.submit(request)
    completions.take(None)
    group.engine.wait(request)
