"""What a launcher starts for each rank: takes the rank's share of the cores, and runs the command.

The command travels in the environment, since launchers split, unquote and look into arguments.
This file runs as a script of its own, without the package, so that it costs a few milliseconds.
"""

import base64
import contextlib
import glob
import json
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

STARTED = b"\x1edistoptrun: started\x1e\n"
VANISHED = b"\x1edistoptrun: vanished\x1e\n"
# Open MPI 4 drops output when its tags would be more than half of it, so lines are padded. And the
# rank's own text must not pass for one of those tags.
DISGUISES = {b"\n": b"\x1f" * 24 + b"\n", b"]<std": b"]\x1f<std"}
# Open MPI answers these signals by killing the job. They travel as two that programs ignore.
SUBSTITUTES: dict[int, int] = {signal.SIGINT: signal.SIGURG, signal.SIGTERM: signal.SIGWINCH}

_VARIABLE = "_DISTOPT_PLAN_{}"
_KEEPER = "_DISTOPT_KEEPER"  # as in distopt/world/aborting.py
_PIECE = 30_000  # Linux limits each variable to 128 KiB
_LOCAL_PLACES = (
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
)


class Plan(NamedTuple):
    command: list[str]
    folder: str
    path: str  # PATH, to which Open MPI adds its own folder
    shares_cores: bool = True
    interfaces: Sequence[str] = ()
    is_mpi: bool = False
    is_open_mpi: bool = False

    @staticmethod
    def here(command: list[str], **details: Any) -> "Plan":
        return Plan(command, os.getcwd(), os.environ.get("PATH", os.defpath), **details)

    def to_environment(self) -> dict[str, str]:
        text = base64.b32encode(json.dumps(self._asdict()).encode()).decode().rstrip("=")
        starts = enumerate(range(0, len(text), _PIECE))
        return {_VARIABLE.format(index): text[start : start + _PIECE] for index, start in starts}

    @staticmethod
    def take_from_environment() -> "Plan":
        pieces: list[str] = []
        while piece := os.environ.pop(_VARIABLE.format(len(pieces)), ""):
            pieces.append(piece)
        if not (text := "".join(pieces)):
            sys.exit("distoptrun: mpirun did not pass on the environment; look at --mpi-args.")
        return Plan(**json.loads(base64.b32decode(text + "=" * (-len(text) % 8))))


def command() -> list[str]:
    return [sys.executable, "-I", "-S", __file__]


def describe_end(status: int) -> str:
    """For a rank that has not left its job."""
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"has vanished with status {status}, as by os._exit(); end a script with sys.exit()"


def cores_of(cpus: set[int], devices: str = "/sys/devices/system/cpu") -> list[list[int]]:
    """The hardware threads of each core, with the cores of a socket next to each other."""
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(cpus):
        topology = f"{devices}/cpu{cpu}/topology"
        socket = _read(f"{topology}/physical_package_id")
        siblings = _read(f"{topology}/thread_siblings_list") or str(cpu)
        cores.setdefault((socket, siblings), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def share_of(cores: list[list[int]], rank: int, size: int) -> tuple[list[int], int]:
    """The hardware threads for a local rank, and how many threads it should run on them."""
    cpus = [cpu for core in cores for cpu in core]
    if size > len(cpus):
        return cpus, 1
    units = cores if size <= len(cores) else [[cpu] for cpu in cpus]
    own = units[rank * len(units) // size : (rank + 1) * len(units) // size]
    return [cpu for unit in own for cpu in unit], max(1, len(cores) // size)


def _take_share() -> None:
    names = next((pair for pair in _LOCAL_PLACES if pair[0] in os.environ), None)
    if names is None:
        return
    rank, size = (int(os.environ[name]) for name in names)
    allowed = os.sched_getaffinity(0)
    cpus, threads = share_of(cores_of(allowed), rank, size)
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    if quota.isdecimal():
        threads = max(1, min(threads, int(quota) // int(period) // size))
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if not chosen:
        os.environ["OMP_NUM_THREADS"] = str(threads)
    elif chosen.isdecimal() and int(chosen) > len(allowed) // size:
        return  # binding would crowd the threads that the user wants onto fewer cores
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setaffinity(0, cpus)


def _limit_ucx_to(interfaces: Sequence[str]) -> None:
    """UCX has one list for interfaces and RDMA ports, and the ports should stay in use."""
    ports = [path.split("/") for path in sorted(glob.glob("/sys/class/infiniband/*/ports/*"))]
    devices = [*interfaces, *(f"{parts[-3]}:{parts[-1]}" for parts in ports)]
    os.environ.setdefault("UCX_NET_DEVICES", ",".join(devices))


def _start_relay() -> None:
    """Runs beside the rank, relays its output, and turns substitutes into their signals."""
    pipes = {target: os.pipe() for target in (1, 2)}
    if child := os.fork():
        os.waitpid(child, 0)
        for target, (_, end) in pipes.items():
            os.dup2(end, target)
        return
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        meanings = {substitute: number for number, substitute in SUBSTITUTES.items()}
        for substitute in meanings:
            signal.signal(substitute, lambda number, _: os.killpg(0, meanings[number]))
        if not os.fork():  # twice, so that the command finds no child that it did not start
            for _, end in pipes.values():
                os.close(end)
            _relay({source: target for target, (source, _) in pipes.items()})
    finally:
        os._exit(0)


def _relay(targets: dict[int, int]) -> None:
    while targets:
        for source in select.select(list(targets), [], [])[0]:
            if not (text := os.read(source, 2**16)):
                del targets[source]
            for plain, disguised in DISGUISES.items():
                text = text.replace(plain, disguised)
            while text:
                text = text[os.write(targets[source], text) :]


def _leave_keeper_behind() -> None:
    """Returns in a child. mpirun watches the parent, and so learns late that a rank has vanished.

    Signals reach both, since launchers send them to the process group.
    """
    listener, name = socket.socket(socket.AF_UNIX), f"{os.getpid()}-{os.urandom(8).hex()}"
    listener.bind(f"\0{name}")
    listener.listen()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not (child := os.fork()):
        listener.close()
        os.environ[_KEEPER] = name
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    listener.setblocking(False)
    lines = []  # distopt/world/lifeline.py has their meaning
    with contextlib.suppress(BlockingIOError):  # not every command is a rank of distopt's
        lines = listener.accept()[0].recv(100, socket.MSG_DONTWAIT).splitlines()
    if len(lines) == 1:
        _give_grace(status, float(lines[0]))
        status = status or 1
        if "PMI_FD" in os.environ:  # MPICH's would wait for any worker that outlives the rank
            code = status if status > 0 else 128 - status
            os.write(int(os.environ["PMI_FD"]), f"cmd=abort exitcode={code}\n".encode())
    _end_with(status)


def _give_grace(status: int, seconds: float) -> None:
    ending = {signal.SIGINT, signal.SIGTERM}
    while signal.sigtimedwait(ending, 0):  # those were for the rank
        continue
    text = f"distoptrun: this rank, on {os.uname().nodename}, {describe_end(status)}."
    text += f" The other ranks have {seconds:g} s to end.\n"
    os.write(sys.stderr.fileno(), text.encode() + VANISHED)
    signal.sigtimedwait(ending, seconds)


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the rank's own
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def main() -> None:
    plan = Plan.take_from_environment()
    if plan.is_mpi and os.getpgrp() == os.getpid():
        if plan.is_open_mpi:
            _start_relay()
        _leave_keeper_behind()
    os.write(sys.stderr.fileno(), STARTED)
    os.environ["PATH"] = plan.path
    if plan.shares_cores:
        _take_share()
    if plan.interfaces:
        _limit_ucx_to(plan.interfaces)
    # Python ignores the first two, and shells the last in jobs that they run in the background.
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    attempt = f"enter the folder {plan.folder!r}"
    try:
        os.chdir(plan.folder)
        attempt = f"run {plan.command[0]!r}"
        os.execvp(plan.command[0], plan.command)
    except OSError as error:
        host = os.uname().nodename
        print(f"distoptrun: cannot {attempt} on {host}: {error.strerror}.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    main()
