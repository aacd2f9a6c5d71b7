"""allreduce and reducescatter over a link, with the core's arithmetic.

Plain sums are the backend's. It would round 16-bit floats at every hop, may drop a NaN in Min and
Max, and lacks several dtypes. For those, ranks scatter their values, and each combines its own
piece from all ranks at once. That sends as many bytes as a ring does.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distopt.base.kinds import ALLREDUCE, REDUCESCATTER
from distopt.collectives.arguments import Adasum, Average, Max, Min, Product, ReduceOp, Sum
from distopt.torch.distributed import buckets
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.transfer import Transfer
from distopt.torch.memory import as_real

_SUMMED_BY_BACKENDS = {
    *(torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}
_WITHOUT_ARITHMETIC = {torch.uint16, torch.uint32, torch.uint64}
_WIRES = {None: None, "float16": torch.float16, "bfloat16": torch.bfloat16}
_COMBINE: dict[ReduceOp, Callable[[Tensor, int], Tensor]] = {
    Average: torch.sum,
    Sum: torch.sum,
    Min: torch.amin,
    Max: torch.amax,
    Product: torch.prod,
}
# Bounds the memory that scattering a large tensor takes.
_CHUNK_ELEMENTS = 1 << 24


def needs_host(transfer: Transfer, dtype: torch.dtype) -> bool:
    """Only the core has Adasum, and integers wide enough to scale and divide exactly."""
    if transfer.kind not in (ALLREDUCE, REDUCESCATTER):
        return False
    if transfer.op is Adasum or dtype in _WITHOUT_ARITHMETIC:
        return True
    if dtype.is_complex:
        return transfer.op is Product
    is_scaled = transfer.op is Average or transfer.prescale != 1 or transfer.postscale != 1
    return is_scaled and not dtype.is_floating_point


def allreduce(link: Link, transfer: Transfer, chosen: Sequence[int]) -> None:
    entries = _entries(transfer, chosen)
    for (dtype, wire, owner), bucket in buckets.fill(entries, link.bucket_bytes):
        factors = _Factors.of(transfer, link.size, wire)
        with bucket.flat(link.device, keep=owner in (None, link.rank)) as flat:
            if transfer.op in (Sum, Average) and dtype in _SUMMED_BY_BACKENDS and wire is None:
                link.sum(factors.before_combining(flat), owner)
                factors.after_combining(flat)
                continue
            for chunk in flat.split(_CHUNK_ELEMENTS):
                piece = math.ceil(len(chunk) / link.size)
                sent = chunk.new_zeros(piece * link.size, dtype=wire)
                sent[: len(chunk)] = _times(chunk, factors.sending)
                link.allgather(
                    sent, _own_piece(link, transfer.op, factors, sent, [piece] * link.size)
                )
                _times(chunk.copy_(sent[: len(chunk)]), factors.receiving)


def reducescatter(link: Link, transfer: Transfer, chosen: Sequence[int]) -> None:
    for i in chosen:
        source, target = as_real(transfer.inputs[i]), as_real(transfer.outputs[i])
        if not source.numel():
            continue
        wire = _wire_for(transfer, transfer.inputs[i])
        factors = _Factors.of(transfer, link.size, wire)
        counts = [rows * math.prod(source.shape[1:]) for rows in transfer.rows[i]]
        sent = source if factors.sending == 1 else source * factors.sending
        sent = sent.to(link.device, wire or source.dtype).contiguous()
        piece = _own_piece(link, transfer.op, factors, sent, counts)
        _times(target.copy_(piece.view(target.shape)), factors.receiving)


@dataclass(frozen=True)
class _Factors:
    """In the order in which they apply. With a wire type, the values are rounded in between."""

    sending: float = 1
    before: float = 1
    divisor: float = 1
    after: float = 1
    receiving: float = 1

    @staticmethod
    def of(transfer: Transfer, size: int, wire: torch.dtype | None) -> "_Factors":
        count = size if transfer.op is Average else 1
        total = transfer.sums[0] if transfer.weighted and transfer.op is Average else count
        divisor = total if total > 0 else 1
        if wire is None:
            return _Factors(before=transfer.prescale, divisor=divisor, after=transfer.postscale)
        # The wire holds a plain mean, which a loss scale or a total weight cannot make underflow.
        receiving = transfer.postscale * count / divisor
        return _Factors(sending=transfer.prescale, divisor=count, receiving=receiving)

    def before_combining(self, values: Tensor) -> Tensor:
        return _times(values, self.before)

    def after_combining(self, total: Tensor) -> Tensor:
        if math.frexp(self.divisor)[0] == 0.5:
            return _times(total, self.after / self.divisor)
        # Given a number, CUDA multiplies by its reciprocal, and a mean of equal values drifts.
        return _times(total.div_(total.new_full((), self.divisor)), self.after)


def _entries(
    transfer: Transfer, chosen: Sequence[int]
) -> Iterator[tuple[tuple[torch.dtype, torch.dtype | None, int | None], Tensor, Tensor]]:
    owners, inputs, outputs = transfer.owners, transfer.inputs, transfer.outputs
    for i in chosen:
        source = as_real(inputs[i])
        target = source if outputs is inputs else as_real(outputs[i])
        owner = None if owners is None else owners[transfer.positions[i]]
        yield (source.dtype, _wire_for(transfer, inputs[i]), owner), source, target


def _wire_for(transfer: Transfer, tensor: Tensor) -> torch.dtype | None:
    is_wide = tensor.dtype in (torch.float32, torch.float64)
    return _WIRES[transfer.wire] if is_wide else None


def _own_piece(
    link: Link, op: ReduceOp, factors: _Factors, sent: Tensor, counts: list[int]
) -> Tensor:
    """Gives the next `counts[r]` elements to each rank r, and combines those that arrive."""
    by_rank = sent.new_empty(link.size, counts[link.rank])
    link.alltoall(by_rank, sent, [counts[link.rank]] * link.size, counts)
    if by_rank.is_floating_point() and by_rank.itemsize == 2:
        by_rank = by_rank.float()
    total = _COMBINE[op](factors.before_combining(by_rank), 0)
    return factors.after_combining(total).to(sent.dtype)


def _times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)
