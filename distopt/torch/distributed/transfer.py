"""A request whose tensors torch.distributed moves."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE, BROADCAST, REDUCESCATTER
from distopt.collectives.arguments import ReduceOp, Sum
from distopt.torch.distributed.gpus import Ordering
from distopt.torch.memory import export

_KINDS = ("allreduce", "broadcast", "allgather", "reducescatter", "alltoall")


class Transfer(_core.Request):
    """Takes dense tensors of any layout, on any devices. Their values travel in row-major order.

    Allreduce and broadcast write to `outputs` or, without, in place. The others get their outputs
    once the ranks have told each other their rows. Raises `NeedsCopy` for a tensor that is not
    dense, or that an allreduce in place would find in another's memory.
    """

    def __init__(
        self,
        kind: int,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor] | None,
        name: str,
        op: ReduceOp = Sum,
        prescale: float = 1.0,
        postscale: float = 1.0,
        root: int = 0,
    ) -> None:
        super().__init__(kind, [], None, name, op, prescale, postscale, root)
        _core.describe(self, export(inputs), kind == ALLREDUCE and outputs is None)
        self.kind, self.name, self.root = kind, name, root
        self.op, self.prescale, self.postscale = op, prescale, postscale
        self.positions = [i for i, tensor in enumerate(inputs) if tensor is not None]
        self._given = list(inputs)
        # Through .data, the channel's thread leaves the tensors' versions to their owner.
        self.inputs = [tensor.data for tensor in inputs if tensor is not None]
        self.outputs = self.inputs if outputs is None else [tensor.data for tensor in outputs]
        self.rows: list[list[int]] = []  # for each tensor whose result has new rows, by rank
        self._allocated: list[Tensor] = []
        # By position, the one rank that needs an allreduce's result, or that a broadcast is from.
        self.owners: Sequence[int] = ()
        self.own_sums: Sequence[float] = ()
        self.gpus = list(dict.fromkeys(tensor.device for tensor in self.inputs if tensor.is_cuda))
        self.ordering = Ordering(())
        self.launched = threading.Event()
        self.failure: DistoptError | None = None

    @property
    def title(self) -> str:
        return f"{_KINDS[self.kind]} {self.name!r}" if self.name else _KINDS[self.kind]

    def owner_of(self, index: int) -> int:
        return self.owners[self.positions[index]] if self.owners else self.root

    def begin(self) -> None:
        """Called by the requesting thread, just before the core gets the request."""
        self.own_sums = self.sums
        self.ordering = Ordering(self.gpus)
        if self.gpus:
            # A rank on NCCL and one on Gloo would wait for each other for ever.
            self.context = f"{self.context}, on the GPU" if self.context else "CUDA tensors"

    def end(self) -> None:
        """Called by the thread that has waited. Until now, the tensors had to stay alive."""
        self.ordering.hand_over((*self.inputs, *self.outputs), self._allocated)
        self._given, self.inputs, self.outputs = [], [], []

    def allocate(self, agreed: _core.Request, rank: int) -> None:
        """Makes the outputs that have new rows, as many as `agreed` has counted."""
        if self.kind in (ALLREDUCE, BROADCAST) or self.rows:
            return
        self.rows = [counts for _, counts in agreed.results()]
        with torch.inference_mode(False):
            self.outputs = self._allocated = [
                like.new_empty(
                    rows[rank] if self.kind == REDUCESCATTER else sum(rows), *like.shape[1:]
                )
                for like, rows in zip(self.inputs, self.rows, strict=True)
            ]

    def take_rows(self) -> list[tuple[Tensor, list[int]]]:
        """Each result that has new rows, with those by rank."""
        allocated, self._allocated = self._allocated, []
        return list(zip(allocated, self.rows, strict=True))
