"""The collectives that Lightning asks a strategy for."""

from typing import Any

import torch
import torch.distributed
from torch import Tensor

import distopt.torch as dist

_OPS = {
    "mean": dist.Average,
    "avg": dist.Average,
    "sum": dist.Sum,
    "min": dist.Min,
    "max": dist.Max,
    "product": dist.Product,
}


def reduce(tensor: Tensor, reduce_op: Any, name: str) -> Tensor:
    op = check_op(reduce_op)
    if op is dist.Average and not (tensor.is_floating_point() or tensor.is_complex()):
        # An epoch's mean is divided by the ranks' mean count of samples, which need not be whole.
        tensor = tensor.to(torch.promote_types(torch.get_default_dtype(), torch.float32))
    return dist.allreduce(tensor, name=name, op=op)


def stack(tensor: Tensor, sync_grads: bool, name: str) -> Tensor:
    with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
        return dist.allgather(tensor.unsqueeze(0), name)


def check_group(group: Any) -> None:
    if group is not None and group is not torch.distributed.group.WORLD:
        raise ValueError(f"DistoptStrategy works over all ranks; leave out the group {group!r}.")


def check_op(reduce_op: Any) -> dist.ReduceOp:
    if isinstance(reduce_op, dist.ReduceOp):
        return reduce_op
    # As under DDP, no op means a sum. The ops of torch.distributed have names.
    name = "sum" if reduce_op is None else str(getattr(reduce_op, "name", reduce_op)).lower()
    if name not in _OPS:
        raise ValueError(f"reduce_op must be one of {', '.join(_OPS)}, not {reduce_op!r}.")
    return _OPS[name]
