"""The C++ core. Private: only distopt's own modules call it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from distopt._core_graphs import *  # noqa: F403
from distopt._core_updates import *  # noqa: F403

class NeedsCopy(ValueError):
    """The core cannot work on a tensor where it lies, but could on a contiguous copy."""

class Request:
    """One collective. csrc/engine/request.h explains the fields.

    `inputs` may have gaps (None). Without `outputs`, allreduce and broadcast work in place.
    """

    splits: Sequence[int]
    context: str
    labels: Sequence[str]
    tally: Sequence[float]
    weighted: bool
    tentative: bool
    def __init__(
        self,
        kind: int,
        inputs: list[object],
        outputs: list[object] | None,
        name: str,
        op: int = ...,
        prescale: float = 1.0,
        postscale: float = 1.0,
        root: int = 0,
    ) -> None: ...
    @property
    def declined(self) -> bool: ...
    def results(self) -> list[tuple[NDArray[np.uint8], list[int]]]:
        """For each tensor whose result the core allocated: its bytes, and the rows by rank."""

class MpiHandles:
    def __init__(
        self,
        module_path: str,
        handle_bytes: int,
        communicator: int,
        byte_type: int,
        any_source: int,
    ) -> None: ...

class Limits:
    def __init__(
        self, warning: float, timeout: float | None, print_warnings: bool, idle_ranks_answer: bool
    ) -> None: ...

class Alarm:
    """Until `stop()`, warns of a wait and ends the process at the deadline, without the GIL."""

    def __init__(self, awaited: str, limits: Limits, /) -> None: ...
    def stop(self) -> None: ...

class Engine:
    """Runs requests through the shared segment `segment_fd`, or through MPI if that is -1."""

    def __init__(
        self,
        rank: int,
        hosts: Sequence[str],
        mpi: MpiHandles | None,
        segment_fd: int,
        crowded: bool,
        limits: Limits,
    ) -> None: ...
    def run(self, request: Request, /) -> None: ...
    def submit(self, request: Request, /) -> None: ...
    def poll(self, request: Request, /) -> bool: ...
    def wait(self, request: Request, /) -> None: ...
    def allreduce(
        self,
        source: object,
        target: object,
        name: str,
        op: int,
        prescale: float,
        postscale: float,
        /,
    ) -> None:
        """Runs an allreduce of one tensor, without the cost of a `Request`."""
    def leave(self) -> None: ...
    def wait_until_closed(self) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def broken(self) -> bool: ...

def shard_reduce(request: Request, owners: Sequence[int]) -> None:
    """Makes an allreduce deliver each tensor to its owner alone or, with none, in even parts."""

def shard_gather(request: Request) -> None:
    """Makes an allreduce give every rank the other ranks' even parts instead."""

def shard_update(
    request: Request, rows: list[tuple[object, ...]], rank: int, size: int, reduces: bool
) -> None:
    """Makes an allreduce of gradients update even parts of the parameters, and gather them.

    Each gradient has a row, which must outlive the request: (settings, parameter, copy, average,
    *state). The state covers this rank's part. Unless `reduces`, that part is reduced already.
    """

def set_error_types(failure: type, mismatch: type, stall: type, /) -> None: ...
def shared_segment_bytes(size: int, /) -> int: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
