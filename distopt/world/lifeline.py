"""Lets another process notice that this rank has vanished, as by `os._exit` or a segfault.

Left alone, MPICH's launcher kills the other ranks at once, and after `os._exit(0)` reports success.
The watcher says what has happened, gives them their grace, and then fails the job. It gets a line
with the seconds of grace, and one more if the rank ends as it should.
"""

import contextlib
import os
import socket
import subprocess

from distopt.world import aborting, agent_line

UNTIED = -1

# Takes words for the rank and for the grace, and perhaps a command that ends the job. It runs in
# the background, so that the program finds no child that it did not start. The last field of a
# process's `stat` is its wait status, until the launcher has collected that.
_WATCHER = """
trap '' HUP INT QUIT TERM USR1 USR2 ALRM
exec 3<&0
{
    read -r grace
    read -r _ && exit
    read -r stat 2>/dev/null </proc/$PPID/stat
    status=${stat##* }
    signal=$((status % 128)) code=$((status / 256))
    what="has vanished, as by os._exit(); end a script with sys.exit()"
    [ "$stat" ] || what="has vanished, by os._exit() or a signal"
    [ $signal = 0 ] || what="was killed by signal $signal" code=$((128 + signal))
    printf 'distopt: %s %s. %s\n' "$1" "$what" "$2" >&2
    shift 2
    sleep "$grace"
    [ "$stat" ] || sleep 1  # the first abort sets the job's status, so let one that knows it win
    echo "cmd=abort exitcode=$((code ? code : 1))"
    "$@"
} <&3 &
"""

_descriptor = UNTIED


def tie(rank: int, grace_seconds: float) -> None:
    global _descriptor
    if _descriptor != UNTIED:
        return
    with contextlib.suppress(OSError):  # then the launcher does as it would without
        if agent_line.exists():
            _descriptor = os.dup(agent_line.connection().fileno())
            return agent_line.send("tied")
        if keeper := os.environ.pop(aborting.KEEPER, None):
            _descriptor = _connect_to_distoptrun(keeper)
        else:
            _descriptor = _start_watcher(rank, grace_seconds)
        os.write(_descriptor, f"{grace_seconds:f}\n".encode())


def untie() -> None:
    with contextlib.suppress(OSError):
        os.write(_descriptor, b"\n")


def descriptor() -> int:
    return _descriptor


def _connect_to_distoptrun(keeper: str) -> int:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"\0{keeper}")
        return line.detach()


def _start_watcher(rank: int, grace_seconds: float) -> int:
    # While the watcher holds this and the rank's outputs open, MPICH's launcher notices nothing.
    connection, scancel = aborting.connection_to_mpich_launcher(), aborting.command_to_end_step()
    if connection is None and scancel is None:
        return UNTIED  # Open MPI's launcher reports it by itself
    who = f"rank {rank} on {socket.gethostname()}"
    grace = f"The job ends within {grace_seconds:g} s."
    watched, own = os.pipe()
    with open(watched, "rb") as source, open(os.dup(1), "wb") as output:
        words = ["/bin/sh", "-c", _WATCHER, "distopt-watcher", who, grace, *(scancel or ())]
        commands = connection or subprocess.DEVNULL
        subprocess.run(words, stdin=source, stdout=commands, pass_fds=[output.fileno()])
    return own


def _let_go_in_child() -> None:
    global _descriptor
    with contextlib.suppress(OSError):
        os.close(_descriptor)
    _descriptor = UNTIED


os.register_at_fork(after_in_child=_let_go_in_child)
