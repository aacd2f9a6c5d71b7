"""allreduce and reducescatter over a link. Only plain sums are left to the backend."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distopt.base.kinds import ALLREDUCE, REDUCESCATTER
from distopt.collectives.arguments import Adasum, Average, Product, Sum
from distopt.torch.distributed import buckets
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.scatter import CHUNK_ELEMENTS, Reduction, reduce_scatter, times
from distopt.torch.distributed.transfer import Transfer
from distopt.torch.memory import as_real

_SUMMED_BY_BACKENDS = {
    *(torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}
_WITHOUT_ARITHMETIC = {torch.uint16, torch.uint32, torch.uint64}
_WIRES = {None: None, "float16": torch.float16, "bfloat16": torch.bfloat16}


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
    for (dtype, wire), bucket in buckets.fill(_entries(transfer, chosen), link.bucket_bytes):
        reduction = Reduction.of(transfer, link.size, wire)
        with bucket.flat(link.device) as flat:
            if transfer.op in (Sum, Average) and dtype in _SUMMED_BY_BACKENDS and wire is None:
                link.sum(reduction.before_combining(flat))
                reduction.after_combining(flat)
                continue
            for chunk in flat.split(CHUNK_ELEMENTS):
                piece = math.ceil(len(chunk) / link.size)
                sent = chunk.new_zeros(piece * link.size, dtype=wire)
                sent[: len(chunk)] = times(chunk, reduction.sending)
                link.allgather(sent, reduce_scatter(link, reduction, sent, [piece] * link.size))
                times(chunk.copy_(sent[: len(chunk)]), reduction.receiving)


def reducescatter(link: Link, transfer: Transfer, chosen: Sequence[int]) -> None:
    for i in chosen:
        source, target = as_real(transfer.inputs[i]), as_real(transfer.outputs[i])
        if not source.numel():
            continue
        wire = _wire_for(transfer, transfer.inputs[i])
        reduction = Reduction.of(transfer, link.size, wire)
        counts = [rows * math.prod(source.shape[1:]) for rows in transfer.rows[i]]
        sent = source if reduction.sending == 1 else source * reduction.sending
        sent = sent.to(link.device, wire or source.dtype).contiguous().view(-1)
        piece = reduce_scatter(link, reduction, sent, counts)
        times(target.copy_(piece.view(target.shape)), reduction.receiving)


def _entries(
    transfer: Transfer, chosen: Sequence[int]
) -> Iterator[tuple[tuple[torch.dtype, torch.dtype | None], Tensor, Tensor]]:
    inputs, outputs = transfer.inputs, transfer.outputs
    for i in chosen:
        source = as_real(inputs[i])
        target = source if outputs is inputs else as_real(outputs[i])
        yield (source.dtype, _wire_for(transfer, inputs[i])), source, target


def _wire_for(transfer: Transfer, tensor: Tensor) -> torch.dtype | None:
    is_wide = tensor.dtype in (torch.float32, torch.float64)
    return _WIRES[transfer.wire] if is_wide else None
