"""One Gloo or NCCL communicator, of which torch's own table of process groups knows nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.torch.memory import bytes_of

_BUCKET_BYTES = 25 << 20


class Link:
    """The operations take contiguous tensors on `device`, and all ranks call them in one order.

    On the CPU they return when done. On a GPU they return at once, and the current stream waits.
    """

    def __init__(
        self,
        backend: Any,
        store: Any,
        device: torch.device,
        bucket_bytes: int,
        hosts: list[list[int]],
    ) -> None:
        self.device = device
        self.hosts = hosts  # the ranks of each, in order
        self.bucket_bytes = bucket_bytes
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._backend = backend
        self._store = store

    def sum(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor]).wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._backend.broadcast(bytes_of(tensor), root).wait()

    def allgather(self, whole: Tensor, own: Tensor) -> None:
        self._backend._allgather_base(bytes_of(whole), bytes_of(own)).wait()

    def alltoall(
        self, received: Tensor, sent: Tensor, from_each: Sequence[int], to_each: Sequence[int]
    ) -> None:
        """The counts are in elements."""
        sizes = [[count * sent.itemsize for count in counts] for counts in (from_each, to_each)]
        options = dist.AllToAllOptions()
        self._backend.alltoall_base(bytes_of(received), bytes_of(sent), *sizes, options).wait()

    def abort(self) -> None:
        """Ends NCCL's kernels, from any thread. Their tensors are then worthless."""
        if self.device.type == "cuda" and self.size > 1:
            with contextlib.suppress(AttributeError):  # it has just been closed
                self._backend.abort()

    def close(self) -> None:
        # Before torch 2.7, only NCCL has it, under the second name.
        for name in ("shutdown", "_shutdown"):
            if hasattr(self._backend, name):
                getattr(self._backend, name)()
                break
        del self._backend, self._store


class Alone(Link):
    """Spares one rank NCCL's time to start, its memory and its sockets."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size, self.hosts = device, 0, 1, [[0]]
        self.bucket_bytes = 0  # so no tensor is copied into one

    def sum(self, tensor: Tensor) -> None:
        pass

    def broadcast(self, tensor: Tensor, root: int) -> None:
        pass

    def allgather(self, whole: Tensor, own: Tensor) -> None:
        bytes_of(whole).copy_(bytes_of(own))

    def alltoall(
        self, received: Tensor, sent: Tensor, from_each: Sequence[int], to_each: Sequence[int]
    ) -> None:
        self.allgather(received, sent)

    def close(self) -> None:
        pass
