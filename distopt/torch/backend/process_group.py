"""torch.distributed's collectives, as distopt's."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from _distopt_torch import NAME
from distopt import _core
from distopt.base.errors import MismatchError
from distopt.base.kinds import BARRIER
from distopt.base.log import logger
from distopt.collectives.arguments import Average, Max, Min, Product, Sum, check_splits
from distopt.collectives.calls import Call
from distopt.torch.backend.work import Completer, Started, Together, Work
from distopt.torch.memory import storage_of
from distopt.torch.sparse import sparse_allreduce
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet, group_of
from distopt.world.subgroups import Subgroups

Gathered = list[tuple[Tensor, list[int]]]  # each result, with its rows by rank
Method = TypeVar("Method", bound=Callable[..., Work])

_OPS = {"SUM": Sum, "AVG": Average, "MIN": Min, "MAX": Max, "PRODUCT": Product, "PREMUL_SUM": Sum}
_BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}


def _when_ready(method: Method) -> Method:
    """Its tensors may be the results of collectives that the script has not waited for."""

    @functools.wraps(method)
    def call(group: "ProcessGroup", *args: Any, **kwargs: Any) -> Work:
        return method(group, *map(group._ready, args), **kwargs)

    return cast(Method, call)


class ProcessGroup(dist.ProcessGroup):
    """Groups of the same ranks share an engine, and their requests differ by name."""

    supports_splitting = supports_coalescing = False

    def __init__(
        self, store: Any, members: ProcessSet, ranks: Sequence[int], pairs: Subgroups, name: str
    ) -> None:
        super().__init__(members.rank(), members.size())  # type: ignore[call-arg]
        self._store, self._members, self._ranks, self._pairs = store, members, ranks, pairs
        self._name, self._group_name, self._description = name, "", ""
        self._completer = Completer()
        self._collectives, self._messages = Started(is_ordered=True), Started(is_ordered=False)
        self._coalesced: Together | None = None

    # Reductions

    @_when_ready
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._reduce("all_reduce", tensors, tensors, opts)

    allreduce_coalesced = allreduce

    @_when_ready
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:  # type: ignore[override]
        own = tensors if self.rank() == opts.rootRank else [each.clone() for each in tensors]
        return self._reduce(f"reduce to rank {self._ranks[opts.rootRank]}", own, tensors, opts)

    def _reduce(self, what: str, tensors: list[Tensor], outputs: list[Tensor], opts: Any) -> Work:
        op, factor = _op_of(opts)
        call: Call[Any]
        if op in _BITWISE:
            call = requests.allgather([each[None] for each in tensors], self._name, self._members)
            fold = functools.partial(functools.reduce, _BITWISE[op])
            return self._start(
                f"{what} by {op}",
                call,
                outputs,
                lambda gathered: _fill(tensors, [fold(rows) for rows, _ in gathered]),
            )
        if tensors[0].is_sparse:
            [tensor] = tensors
            own = tensor if factor == 1 else tensor * factor
            call = sparse_allreduce(own, self._name, _OPS[op], self._members)
            return self._start(call.request.context, call, outputs, tensor.copy_)
        call = requests.allreduce(
            _data(tensors), True, self._name, _OPS[op], factor, 1.0, self._members
        )
        return self._start(what, call, outputs)

    @_when_ready
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        op, factor = _op_of(opts)
        if op in _BITWISE:
            raise ValueError(f"reduce_scatter does not offer {op}; use all_reduce.")
        self._check_parts(inputs, outputs)
        flat = [each.reshape(-1) for each in inputs]
        call = requests.reducescatter(flat, self._name, _OPS[op], factor, 1.0, self._members)
        return self._start("reduce_scatter", call, outputs, _filling(outputs))

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    @_when_ready
    def reduce_scatter(  # type: ignore[override]
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        [output], [parts] = outputs, inputs
        if len(set(self._sizes_of(parts))) == 1:
            return self.reduce_scatter_single(output, _joined(parts), opts)
        own = self.rank()
        sums = [each.detach().clone() for each in parts]
        sums[own] = output.detach().copy_(parts[own].detach().reshape(output.shape))
        return self._reduce("reduce_scatter", sums, outputs, opts)

    # Moves

    @_when_ready
    def broadcast(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = self._ranks[getattr(opts, "rootRank", opts or 0)]
        call = requests.broadcast(_data(tensors), True, root, self._name, self._members)
        return self._start("broadcast", call, tensors)

    @_when_ready
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        self._check_parts(outputs, inputs)
        rows = [each.reshape(1, -1) for each in inputs]  # so ranks must agree on the size
        call = requests.allgather(rows, self._name, self._members)
        return self._start("all_gather", call, outputs, _filling(outputs))

    def all_gather_single(self, whole: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([whole], [own], opts)

    @_when_ready
    def allgather(  # type: ignore[override]
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        """For each input, a list by rank. The ranks' sizes may differ, if all expect the same."""
        sizes = [self._sizes_of(parts) for parts in outputs]
        call = requests.allgather([each.reshape(-1) for each in inputs], self._name, self._members)

        def deliver(gathered: Gathered) -> None:
            for parts, result in zip(outputs, gathered, strict=True):
                self._distribute(parts, *result)

        every = [part for parts in outputs for part in parts]
        return self._start(f"all_gather of the sizes {sizes}", call, every, deliver)

    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather(list(map(list, zip(*by_rank, strict=True))), inputs)

    @_when_ready
    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Work:  # type: ignore[override]
        [own], root = inputs, opts.rootRank
        received = outputs[0] if outputs else self._only(None, own)
        return self._exchange(
            f"gather to rank {self._ranks[root]}", received, self._only(root, own)
        )

    @_when_ready
    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Work:  # type: ignore[override]
        [own], root = outputs, opts.rootRank
        sent = inputs[0] if inputs else self._only(None, own)
        return self._exchange(f"scatter from rank {self._ranks[root]}", self._only(root, own), sent)

    @_when_ready
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._exchange("all_to_all", outputs, inputs)

    @_when_ready
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, from_each: Any, to_each: Any, opts: Any = None
    ) -> Work:
        parts = output.detach().split(
            check_splits(list(from_each) or None, len(output), self.size())
        )
        call = requests.alltoall(whole, list(to_each) or None, self._name, self._members)
        return self._start("all_to_all", call, [output], lambda r: self._distribute(parts, *r[0]))

    def _exchange(self, what: str, received: list[Tensor], sent: list[Tensor]) -> Work:
        self._sizes_of(received)
        sizes, whole = self._sizes_of(sent), _joined(sent)
        call = requests.alltoall(whole, sizes, self._name, self._members)
        return self._start(what, call, received, lambda r: self._distribute(received, *r[0]))

    def barrier(self, opts: Any = None) -> Work:
        request = _core.Request(BARRIER, [], None, self._name)
        call = Call(group_of(self._members).engine, BARRIER, self._name, request, lambda: None)
        return self._start("barrier", call, [])

    # Between two ranks, where a message is a broadcast in their pair

    def send(self, tensors: list[Tensor], receiver: int, tag: int = 0) -> Work:
        return self._message(tensors, self.rank(), receiver, tag)

    def recv(self, tensors: list[Tensor], sender: int, tag: int = 0) -> Work:
        return self._message(tensors, sender, self.rank(), tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        raise ValueError(f"As on NCCL, recv needs its sender on the backend {NAME!r}; pass src.")

    @_when_ready
    def _message(self, tensors: list[Tensor], sender: int, receiver: int, tag: int) -> Work:
        if (
            sender == receiver
            or not 0 <= min(sender, receiver) <= max(sender, receiver) < self.size()
        ):
            raise ValueError(
                f"A message needs two different ranks from 0 to {self.size() - 1} of its group, "
                f"not {sender} and {receiver}."
            )
        is_sender = sender == self.rank()
        source, target = self._ranks[sender], self._ranks[receiver]
        pair = self._pairs.with_peer(target if is_sender else source)
        name = f"send from rank {source} to rank {target} with tag {tag} in {self._name}"
        flat = [each.contiguous().view(-1) for each in _data(tensors)]  # shapes need not match
        call = requests.broadcast(flat, True, source, name, pair)
        copied = [i for i, each in enumerate(tensors) if not (is_sender or each.is_contiguous())]

        def deliver(_: object) -> None:
            _fill([tensors[i] for i in copied], [flat[i] for i in copied])

        return self._note(Work(call, tensors, deliver, self._completer, self._messages))

    # What they share

    def _start(
        self,
        what: str,
        call: Call[Any],
        outputs: list[Tensor],
        deliver: Callable[[Any], object] | None = None,
    ) -> Work:
        call.request.context = what
        self._completer.catch_up()
        return self._note(Work(call, outputs, deliver, self._completer, self._collectives))

    def _note(self, work: Work) -> Work:
        if self._coalesced:
            self._coalesced.works.append(work)
        return work

    def _ready(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self._ready, given))
        if not isinstance(given, Tensor):
            return given
        if hasattr(given, "trigger_wait"):  # what a functional collective returns
            given = given.trigger_wait()
        storage = storage_of(given)
        for work in self._collectives.before():
            if work.writes_to(given, storage):
                work.wait()
        return given

    def _distribute(self, parts: Sequence[Tensor], result: Tensor, rows: list[int]) -> None:
        pieces = result.split(rows)
        for rank, part, piece in zip(self._ranks, parts, pieces, strict=True):
            if (part.numel(), part.dtype) != (piece.numel(), piece.dtype):
                raise MismatchError(
                    f"Rank {rank} has sent {piece.numel()} elements of {piece.dtype} in "
                    f"{self._name}, where rank {self._ranks[self.rank()]} has room for "
                    f"{part.numel()} of {part.dtype}. Give each output its input's size and dtype."
                )
        _fill(parts, pieces)

    def _sizes_of(self, parts: Sequence[Tensor]) -> list[int]:
        if len(parts) != self.size():
            raise ValueError(
                f"The list needs a tensor for each of the {self.size()} ranks, not {len(parts)}."
            )
        return [each.numel() for each in parts]

    def _check_parts(self, wholes: list[Tensor], parts: list[Tensor]) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            if (whole.numel(), whole.dtype) != (part.numel() * self.size(), part.dtype):
                raise ValueError(
                    f"{self.size()} parts of {part.numel()} elements of {part.dtype} do not make a "
                    f"tensor of {whole.numel()} elements of {whole.dtype}. Give that their dtype, "
                    "and the sum of their sizes."
                )

    def _only(self, rank: int | None, tensor: Tensor) -> list[Tensor]:
        return [tensor if each == rank else tensor.new_empty(0) for each in range(self.size())]

    # What torch asks of a group, and would otherwise ask of a backend in C++

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = Together()

    def _end_coalescing(self, device: torch.device) -> Any:
        together, self._coalesced = self._coalesced, None
        return together

    def shutdown(self) -> None:
        """The rank stays in distopt's job until it exits."""
        for work in self._collectives.before():
            if error := work.claim():
                logger.error("a collective that nobody has waited for has failed. %s", error)
        self._completer.close()

    # Their names before torch 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]


def _op_of(opts: Any) -> tuple[str, float]:
    """Its name, and the factor of each rank's values."""
    op: Any = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    name: str = getattr(op, "op", op).name
    return name, float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0


def _data(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As with torch's own backends, autograd does not learn of a write."""
    return [each.data for each in tensors]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1) for each in parts])


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source.view(target.shape))


def _filling(targets: list[Tensor]) -> Callable[[Gathered], None]:
    return lambda gathered: _fill(targets, [result for result, _ in gathered])
