"""The C++ core. Private: only distopt's own modules call it."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

class NeedsCopy(ValueError):
    """The core cannot work on a tensor where it lies, but could on a contiguous copy."""

class Request:
    """One collective. csrc/engine/request.h explains the fields.

    `inputs` may have gaps (None). Without `outputs`, allreduce and broadcast work in place.
    """

    splits: Sequence[int]
    context: str
    labels: Sequence[str]
    sums: Sequence[float]
    weighted: bool
    tentative: bool
    yields: bool
    over_active: bool
    wire: str | None
    quantised: bool
    joins: bool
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
    @property
    def joined(self) -> int: ...
    @property
    def last_to_join(self) -> int: ...
    @property
    def turn(self) -> int: ...
    def results(self) -> list[tuple[NDArray[np.uint8], list[int]]]:
        """For each tensor whose result the core allocated: its bytes, and the rows by rank."""

class Network:
    """Messages between two ranks: see csrc/transport/network.h."""

    def lost(self) -> int | None: ...
    def finish(self, together: bool, /) -> None: ...

class Channel(Network):
    """Some ranks of a mesh: see csrc/transport/zeromq_mesh.h."""

    def post(self, data: bytes, peer: int, tag: int, /) -> None: ...
    def take(self, peer: int, tag: int, seconds: float, /) -> bytes | None: ...
    def drop_messages(self) -> None: ...

class Mesh:
    def __init__(
        self,
        module_path: str,
        rank: int,
        size: int,
        address: str,
        listening: list[tuple[int, bytes]],
        connecting: list[tuple[int, bytes]],
        credential: bytes,
        /,
    ) -> None: ...
    @property
    def address(self) -> str: ...
    def meet(self, addresses: list[str], /) -> None: ...
    def channel(self, id: int, ranks: list[int], /) -> Channel: ...
    def lose(self, rank: int, /) -> None:
        """From now on that rank counts as vanished here, which ends all waits in its channels."""
    def close(self) -> None: ...

def mpi_network(
    module_path: str, handle_bytes: int, communicator: int, byte_type: int, any_source: int
) -> Network: ...

class Limits:
    def __init__(
        self,
        warning: float,
        timeout: float | None,
        print_warnings: bool,
        idle_ranks_answer: bool,
        silence: float | None = None,
        drop: float | None = None,
    ) -> None:
        """Without a `timeout`, `silence` is the deadline for ranks that do not answer.

        In an elastic job, they count as lost after `drop`.
        """
    @property
    def silence(self) -> float: ...

class Abort:
    """A way to end the job: by the network, or else by this process's end, perhaps `by_signal`.

    First `announcement` goes to standard error, and a newline to the descriptor `lifeline`.
    """

    def __init__(
        self, network: Network | None, by_signal: bool, announcement: bytes, lifeline: int, /
    ) -> None: ...
    def __call__(self, status: int, /) -> NoReturn: ...

class Alarm:
    """Until `stop()`, warns of a wait and aborts at the deadline, which `setting` can raise."""

    def __init__(self, awaited: str, limits: Limits, setting: str, abort: Abort, /) -> None: ...
    def release(self) -> None:
        """Lets it run until the process ends."""

    def stop(self) -> None: ...

class SigtermDelay:
    """Puts off a SIGTERM that nothing handles, until all ranks of `engine` have had one.

    After `grace` seconds the job is aborted, unless `stop()` has been called.
    """

    def __init__(self, engine: Engine, grace: float, abort: Abort, /) -> None: ...
    def stop(self) -> None: ...

def await_output() -> None:
    """Returns once the launcher has read standard output and error, or after 2 s."""

def exit_with(status: int | None, network: Network | None, together: bool, /) -> None:
    """Once Python has been finalised, finishes the network and gives the process this status."""

class Wiring:
    """How a rank reaches others: the network, and its host's `segment_fd` unless that is -1."""

    def __init__(
        self,
        rank: int,
        host_of: Sequence[int],
        network: Network | None,
        segment_fd: int,
        crowded: bool,
        only_barriers: bool = False,
    ) -> None: ...

class Engine:
    """Runs the requests of one group of ranks."""

    def __init__(self, wiring: Wiring, hosts: Sequence[str], limits: Limits) -> None: ...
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
        prescale: object,
        postscale: object,
        /,
    ) -> bool:
        """Runs an allreduce of one tensor, without the cost of a `Request`.

        Does nothing and returns False, unless the tensor is row-major and the factors are floats.
        """
    def belong_to(self, world: Engine, process_set: int, ranks: Sequence[int], /) -> None:
        """Makes a new engine that of a process set, whose members are these ranks of `world`."""
    def start_timeline(self, path: bytes, mark_cycles: bool, /) -> None: ...
    def stop_timeline(self) -> None: ...
    def leave(self) -> None: ...
    def end_generation(self) -> None:
        """Breaks it as the loss of a rank does, and tells nobody."""
    @property
    def has_lost_a_rank(self) -> bool: ...
    @property
    def is_sender(self) -> bool:
        """Whether a quantised allreduce uses this rank's residuals."""

    def wait_until_closed(self) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def broken(self) -> bool: ...
    @property
    def interrupted(self) -> bool:
        """Whether it is broken by a signal, here or on another rank, and not by a fault."""

    def withdraw(self) -> bool:
        """Once broken: cancels its receives, and returns whether all that it sent has left."""

def shard_reduce(request: Request, owners: Sequence[int]) -> None:
    """Makes an allreduce deliver each tensor to its owner alone or, with none, in even parts."""

def fingerprint(
    value: Any,
    first: float = 0.0,
    last: float = 1.0,
    convert: Callable[[Any, float, float], Any] | None = None,
    ignored: frozenset[str] | None = None,
) -> int:
    """A 64-bit hash of numbers, strings and tensors, also in lists, tuples and dicts.

    Of each tensor it reads the memory from the share `first` to the share `last`. For anything that
    it cannot read, it takes `convert(that, first, last)` instead. Of a dict it takes the keys that
    are integers, or strings that are not `ignored`.
    """

def read_gradients(
    params: list[Any], checks_values: bool
) -> tuple[list[Any], list[Any], list[int | None], bool]:
    """Each one's `grad`, a weak reference to that and its `_version`, or None for all three.

    The flag says that values were checked, and that none needs a gradient or has a sign pending.
    """

def change_class(objects: list[Any], old: type, new: type, /) -> None:
    """Of those that have exactly the `old` one."""

def forms_of(tensors: list[Any], sampled: int) -> tuple[bytes, int]:
    """Is equal for equal dtypes, shapes and layouts. The tensors must be dense and on the CPU.

    With them, a fingerprint of the first bytes of each of the first `sampled` tensors.
    """

def shard_gather(request: Request) -> None:
    """Makes an allreduce give every rank the other ranks' even parts instead."""

def shard_update(
    request: Request, rows: list[tuple[object, ...]], rank: int, size: int, reduces: bool
) -> None:
    """Makes an allreduce of gradients update even parts of the parameters, and gather them.

    Each gradient has a row, which must outlive the request: (settings, parameter, copy, average,
    *state). The state covers this rank's part. Unless `reduces`, that part is reduced already.
    """

def set_error_types(failure: type, mismatch: type, stall: type, loss: type, /) -> None: ...
def shared_segment_bytes(size: int, /) -> int: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None:
    """The only way to test a narrower processor's kernels on this one."""

# Norms and updates. Tensors are dense and on the CPU, or `NeedsCopy` is raised. No result depends
# on `threads` or on the instruction set. csrc/kernels/updates.h has the arithmetic.

def norms(tensors: list[Any], power: float, threads: int = 1) -> list[float]:
    """For each float or complex tensor, the sum of |x|**power in float64. No root is taken.

    With an infinite power, the greatest |x|. NaN if an element is, and 0 for an empty tensor.
    """

class AdamMath(enum.Enum):
    ApexAdam = 0
    ApexAdamW = 1
    TorchAdam = 2
    TorchAdamW = 3

class AdamSettings:
    def __init__(
        self,
        *,
        math: AdamMath,
        step: float,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        maximize: bool = False,
        gradient_scale: float = 1.0,
        average_weight: float = 1.0,
    ) -> None: ...

class SgdSettings:
    def __init__(
        self,
        *,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        first_step: bool = False,
        weight_decay: float = 0.0,
        maximize: bool = False,
        gradient_scale: float = 1.0,
        average_weight: float = 1.0,
    ) -> None: ...

def adam_update(
    parameters: list[Any],
    gradients: list[Any],
    exp_avgs: list[Any],
    exp_avg_sqs: list[Any],
    settings: Sequence[AdamSettings],
    *,
    max_exp_avg_sqs: list[Any] | None = None,
    copies: list[Any] | None = None,
    averages: list[Any] | None = None,
    threads: int = 1,
) -> None:
    """Updates in place, or raises before anything is written.

    Every list has an entry for each parameter, of its shape and layout; the optional lists may
    have gaps (None). A parameter whose gradient is None needs no state, and only its copy and
    average are written. The state has its parameter's dtype. Autograd is not told of the change.
    """

# PowerSGD. All are row-major float32 matrices. `left` has a column for each of the matrix's rows,
# `right` one for each of its columns, and both have a row for each rank of the approximation.

_Matrix = NDArray[Any]

def project(
    matrix: _Matrix,
    left: _Matrix,
    right: _Matrix,
    gradient: _Matrix,
    factor: float,
    residual: _Matrix,
    /,
) -> None:
    """matrix = factor * gradient + residual, which may be the matrix; left = right @ matrix.T"""

def project_back(matrix: _Matrix, left: _Matrix, right: _Matrix, /) -> None:
    """right = left @ matrix"""

def expand(matrix: _Matrix, left: _Matrix, right: _Matrix, /) -> None:
    """matrix = left.T @ right"""

def deflate(matrix: _Matrix, left: _Matrix, right: _Matrix, /) -> None:
    """matrix -= left.T @ right"""

def orthonormalise(rows: _Matrix, /) -> None:
    """In order. A row that depends on those before it becomes zero."""

# What TensorFlow and XLA call.

def write_call(
    kind: int,
    name: str,
    op: int,
    prescale: float,
    postscale: float,
    root: int,
    context: str,
    labels: Sequence[str],
    members: str,
    wire: str,
    over_active: bool,
    counts_active: bool,
    is_checked: bool,
    weighted: int | None,
    /,
) -> bytes:
    """All of a request but its tensors, as the TensorFlow ops and the XLA handler read it."""

def describe_weight(weight: float, /) -> str:
    """For the context of a request that is to run only if all ranks have that weight."""

def postpone_check(check: int, updates: int, /) -> None:
    """Lets so many updates pass before the replica's check of this number is due again."""

def sums_for_check(check: int, fingerprint: int, abstains: bool, /) -> list[float]:
    """Counts an update, and returns the sums for its exchange: see csrc/bindings/checks.h."""

def check_updates(check: int, /) -> int: ...
def forget_check(check: int, /) -> None: ...
def check_is_due(own: Sequence[float], /) -> bool: ...
def check_needs_look(total: Sequence[float], ranks: int, /) -> bool: ...
def register_tensorflow_ops() -> None:
    """Adds DistoptExchange and DistoptExchangeRows to the TensorFlow that is loaded."""

def register_handler_with_tensorflow(target: str, /) -> bool:
    """Adds the handler to TensorFlow's XLA as the custom call `target`, if that XLA allows."""

def xla_handler() -> object:
    """The handler, in a capsule for `jax.ffi.register_ffi_target`."""

# Tensors that travel by another way, and are only described to the core.

def describe(request: Request, tensors: list[object], apart: bool) -> None:
    """Gives a request the dtypes and shapes of dense tensors on any device; they may have gaps.

    With `apart`, raises `NeedsCopy` if two share memory.
    """

def follow_up(request: Request) -> None:
    """Marks a request that distopt's own thread makes, to carry out a described one."""

def set_dlpack_device(capsule: object, number: int) -> None:
    """Changes the device's number in an unused DLPack capsule."""

def watch_external(engine: Engine, request: Request, waited: Stopwatch) -> None:
    """Probes, warns and enforces the deadlines while a request's bytes move. Raises once broken."""

def give_up(engine: Engine, reason: str, interrupted: bool = False) -> None:
    """Breaks the engine, and tells the other ranks why."""

class Stopwatch:
    """Remembers when it was made."""

class Completions:
    """The tickets of requests that are done, in the order in which the engine finished them."""

    def expect(self, request: Request, ticket: int) -> None: ...
    def put(self, ticket: int) -> None: ...
    def take(self, seconds: float | None) -> int | None: ...
