"""Carries out a group's transfers, in the order in which its ranks agreed on them.

A thread of the channel's own launches them, since the script's thread may be blocked elsewhere
while other ranks wait. That thread can be stuck in a backend beyond recall, so whoever waits for it
watches the deadlines.
"""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt import _core
from distopt.base.errors import DistoptError, PeerLostError
from distopt.base.kinds import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER
from distopt.base.log import logger
from distopt.torch.distributed import host, moves, reductions, shards
from distopt.torch.distributed.connecting import connect
from distopt.torch.distributed.gpus import Streams
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.transfer import Transfer
from distopt.world import exits
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

_CHECK_SECONDS = 0.02
_CLOSE_SECONDS = 10.0
_GRACE_SECONDS = 5.0  # for what is on the GPU when the job breaks
_NEWS_SECONDS = 1.0
_STOP = 0  # no transfer's ticket


class Channel:
    """Runs `Transfer`s as an engine runs requests."""

    def __init__(self, group: Group) -> None:
        self._group, self._engine = group, group.engine
        self._pending: dict[int, Transfer] = {}
        self._tickets = itertools.count(_STOP + 1)
        self._agreed = _core.Completions()

        # Only the channel's thread changes these.
        self._links: dict[str, Link | None] = {}
        self._streams: Streams = {}
        self._current: tuple[Transfer, _core.Stopwatch] | None = None
        self._on_gpu: deque[tuple[Transfer, _core.Stopwatch]] = deque()
        self._fault: Exception | None = None
        self._abort_at: float | None = None
        self._thread = threading.Thread(target=self._serve, name="distopt-torch", daemon=True)
        self._thread.start()

    def run(self, transfer: Any, /) -> None:
        with self._interruptible():
            with self._enlisted(transfer):
                self._engine.run(transfer)
            self.wait(transfer)

    def submit(self, transfer: Any, /) -> None:
        with self._enlisted(transfer):
            self._engine.submit(transfer)

    def poll(self, transfer: Any, /) -> bool:
        try:
            if not transfer.launched.is_set():
                self._watch()
        except DistoptError:
            return True
        return bool(transfer.launched.is_set())

    def wait(self, transfer: Any, /) -> None:
        """The host waits until the transfer is launched, and the current stream until it ends."""
        self._await_launch(transfer)
        if transfer.failure:
            raise transfer.failure
        transfer.end()

    def flush(self) -> None:
        for transfer in list(self._pending.values()):
            with contextlib.suppress(DistoptError):  # its handle keeps the error
                self._await_launch(transfer)

    def close(self) -> None:
        del _channels[self._group]
        if self._has_lost_its_generation():
            self._abandon()
        # After a fault a backend may never finish, nor its destructor. The job is aborted at exit.
        elif not self._engine.broken:
            self._agreed.put(_STOP)
            self._thread.join(_CLOSE_SECONDS)
            # NCCL closes only once the host's other ranks do, and one may be saving a checkpoint.
            if self._thread.is_alive():
                exits.join_at_exit(self._thread)

    def _has_lost_its_generation(self) -> bool:
        return self._group.settings.is_elastic and self._engine.has_lost_a_rank

    def _abandon(self) -> None:
        """A transfer that went on could write into the state after it has been restored."""
        self._abort_links()
        self._agreed.put(_STOP)
        self._thread.join(3 * self._group.settings.drop_seconds)
        if self._thread.is_alive():
            logger.error("torch.distributed does not let go, so this rank ends, to be replaced.")
            os._exit(1)

    def _abort_links(self) -> None:
        for link in filter(None, list(self._links.values())):
            link.abort()

    @contextlib.contextmanager
    def _enlisted(self, transfer: Transfer) -> Iterator[None]:
        ticket = next(self._tickets)
        self._agreed.expect(transfer, ticket)
        transfer.begin()
        self._pending[ticket] = transfer
        try:
            yield
        except BaseException:
            if not transfer.turn:
                self._pending.pop(ticket, None)
            raise

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """As in the core, a signal handler that raises breaks the job, whose ranks may wait."""
        try:
            yield
        except (DistoptError, ValueError):
            raise
        except BaseException:
            _core.give_up(self._engine, "a wait for a collective was interrupted", interrupted=True)
            raise

    def _await_launch(self, transfer: Transfer) -> None:
        with self._interruptible():
            self._engine.wait(transfer)
            while not transfer.launched.wait(_CHECK_SECONDS):
                self._watch()

    def _watch(self) -> None:
        """Raises if the transfer under way, which the others are queued behind, has stalled."""
        if current := self._current:
            _core.watch_external(self._engine, *current)

    def _serve(self) -> None:
        is_stopped = False
        while self._on_gpu or not is_stopped:
            ticket = self._agreed.take(_CHECK_SECONDS if self._on_gpu else None)
            is_stopped |= ticket == _STOP
            if ticket:
                self._launch(ticket)
            self._watch_gpu()
        for link in filter(None, self._links.values()):
            link.close()

    def _launch(self, ticket: int) -> None:
        if (transfer := self._pending.get(ticket)) is None:
            return
        self._current = transfer, _core.Stopwatch()
        try:
            self._engine.wait(transfer)  # it is done, and raises unless the ranks agree
            if self._fault:
                raise self._fault
            if self._has_lost_its_generation():
                raise PeerLostError(f"{transfer.title} cannot complete, because a rank is lost.")
            if transfer.inputs and not transfer.declined:
                # Only in this mode may tensors that were made in it be written.
                with torch.inference_mode(), transfer.ordering.aside(self._streams):
                    self._carry(transfer)
                if transfer.gpus:
                    self._on_gpu.append((transfer, _core.Stopwatch()))
        except DistoptError as error:
            transfer.failure = error
        except Exception as error:
            transfer.failure = self._give_up(transfer, error)
        self._current = None
        self._pending.pop(ticket, None)
        transfer.launched.set()

    def _carry(self, transfer: Transfer) -> None:
        kind, dtypes = transfer.kind, [tensor.dtype for tensor in transfer.inputs]
        unfit = {dtype for dtype in set(dtypes) if reductions.needs_host(transfer, dtype)}
        by_link = [i for i, dtype in enumerate(dtypes) if dtype not in unfit]
        # Only the core can shadow for a rank in join().
        if transfer.joined or not by_link or (link := self._link_for(transfer)) is None:
            host.carry(self._group, transfer, range(len(dtypes)))
            return
        transfer.allocate(transfer, link.rank)
        if transfer.owners:
            half = shards.reduce_to_owners if kind == ALLREDUCE else shards.gather_from_owners
            half(link, transfer, by_link)
        elif kind == ALLREDUCE:
            reductions.allreduce(link, transfer, by_link)
        elif kind == REDUCESCATTER:
            reductions.reducescatter(link, transfer, by_link)
        elif kind == BROADCAST:
            moves.broadcast(link, transfer)
        elif kind == ALLGATHER:
            moves.allgather(link, transfer)
        else:
            moves.alltoall(link, transfer)
        if unfit:
            host.carry(self._group, transfer, [i for i, each in enumerate(dtypes) if each in unfit])

    def _link_for(self, transfer: Transfer) -> Link | None:
        """NCCL stays on the first GPU that it sees, and other tensors pass through that one."""
        device = transfer.gpus[0] if transfer.gpus else torch.device("cpu")
        if device.type not in self._links:
            self._links[device.type] = connect(self._group, device)
        return self._links[device.type]

    def _give_up(self, transfer: Transfer, error: Exception) -> DistoptError:
        """Other ranks are somewhere in the transfer, and must not wait for this one."""
        self._fault = error
        if (lost := self._await_news_of_loss()) is not None:
            return PeerLostError(f"{transfer.title} failed: rank {lost} has vanished ({error}).")
        reason = f"torch.distributed failed: {str(error).strip().rstrip('.')}."
        _core.give_up(self._engine, reason)
        failure = DistoptError(
            f"{transfer.title} cannot complete, because {reason} "
            "The job cannot communicate any more, and must be restarted."
        )
        failure.__cause__ = error
        return failure

    def _await_news_of_loss(self) -> int | None:
        """The backend may see a connection close before the core's network has."""
        bootstrap, end = self._group.bootstrap, time.monotonic() + _NEWS_SECONDS
        while bootstrap and bootstrap.library == "zeromq" and time.monotonic() < end:
            if (lost := bootstrap.network().lost()) is not None:
                return lost
            time.sleep(0.002)
        return None

    def _watch_gpu(self) -> None:
        """The script has these results already, and may be blocked on them inside CUDA."""
        try:
            while self._on_gpu and self._on_gpu[0][0].ordering.is_done():
                self._on_gpu.popleft()
            if self._on_gpu:
                _core.watch_external(self._engine, *self._on_gpu[0])
            self._abort_at = None
        except RuntimeError as error:
            if self._has_lost_its_generation():  # no commit can succeed any more
                self._abort_links()
                return self._on_gpu.clear()
            # The GPU may only be behind the host, as it usually is, and the script may yet handle
            # the error itself: with a checkpoint after Ctrl-C, or the traceback of a CUDA error.
            self._abort_at = self._abort_at or time.monotonic() + _GRACE_SECONDS
            if time.monotonic() < self._abort_at:
                return
            # To abort NCCL alone would let the script go on with whatever the tensors hold.
            exits.fail(f"{error} This rank's GPU still waits for that collective.")


_channels: dict[Group, Channel] = {}
_making_channel = threading.Lock()


def uses_torch_distributed(tensors: Sequence[Any], process_set: ProcessSet) -> bool:
    """Whether one travels through torch.distributed, which then carries the others with it."""
    if group_of(process_set).settings.transport == "torch":
        return any(isinstance(each, Tensor) and (each.is_cpu or each.is_cuda) for each in tensors)
    return torch.cuda.is_initialized() and any(getattr(each, "is_cuda", False) for each in tensors)


def channel_of(group: Group) -> Channel:
    if group not in _channels:
        with _making_channel:
            if group not in _channels:
                _channels[group] = Channel(group)
                group.backends.append(_channels[group])
    return _channels[group]


def runner_of(request: _core.Request, process_set: ProcessSet) -> Channel | _core.Engine:
    group = group_of(process_set)
    return channel_of(group) if isinstance(request, Transfer) else group.engine
