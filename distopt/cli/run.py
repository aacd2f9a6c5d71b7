"""`distoptrun`: starts a job with the mpirun of the MPI library that mpi4py loads."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.cli import hosts
from distopt.cli.findings import abridged
from distopt.cli.flags import START_TIMEOUT_SECONDS, parse
from distopt.cli.installed import show_build
from distopt.cli.library import find_mpirun, load_library
from distopt.cli.mpirun import invocation_of
from distopt.cli.output import make_folders, note
from distopt.cli.supervisor import Supervisor
from distopt.world.settings import read_settings


def main(arguments: Sequence[str] | None = None) -> int:
    flags = parse(sys.argv[1:] if arguments is None else arguments)
    for text in flags.notes:
        note(text)
    try:
        return show_build() if flags.check_build else _run(flags)
    except DistoptError as error:
        note(f"error: {error}")
        return 1


def _run(flags: argparse.Namespace) -> int:
    ranks_on: dict[str, int] = {}
    if flags.hosts is not None or flags.hostfile is not None:
        is_file = flags.hosts is None
        slots = hosts.read_hostfile(flags.hostfile) if is_file else hosts.parse_hosts(flags.hosts)
        flags.size = flags.size or min(sum(slots.values()), hosts.MOST_RANKS)
        ranks_on = hosts.fill(slots, flags.size)
    settings = settings_of(flags)
    read_settings({**os.environ, **settings})  # one error here, in place of one on every rank
    library = load_library()
    mpirun = find_mpirun(library)
    start_timeout = flags.start_timeout
    if start_timeout is None:
        # Ranks report their start in their output, which --mpi-args may send elsewhere.
        start_timeout = 0 if flags.mpi_args else START_TIMEOUT_SECONDS
    with tempfile.TemporaryDirectory(prefix="distoptrun-") as scratch:
        invocation = invocation_of(mpirun, flags, ranks_on, settings, Path(scratch))
        if flags.verbose:
            note(f"MPI: {library.name}, from {library.path}")
            listed = ",".join(f"{host}:{count}" for host, count in ranks_on.items())
            note(f"{flags.size} ranks on {listed or 'this host, or those of the scheduler'}")
            note(f"each runs: {shlex.join([*map('='.join, settings.items()), *flags.command])}")
            note(f"through: {shlex.join(invocation.command)}")
        has_files = flags.output_filename is not None
        folders = make_folders(flags.output_filename, flags.size) if has_files else []
        supervisor = Supervisor(invocation, flags.size, folders, flags.prefix_output_with_timestamp)
        status = supervisor.run(start_timeout)
    late = supervisor.not_started()
    if supervisor.timed_out:
        note(_blame(late, ranks_on, f"after {start_timeout:g} s") + " Or raise --start-timeout.")
    elif status and late and set(ranks_on) - {"localhost"}:
        note(_blame(late, ranks_on, "when the job ended"))
    return status


def settings_of(flags: argparse.Namespace) -> dict[str, str]:
    """The `DISTOPT_*` variables that the flags stand for."""
    megabytes = flags.fusion_threshold_mb
    values = {
        "TIMELINE": flags.timeline_filename,
        "FUSION_THRESHOLD": None if megabytes is None else round(megabytes * 2**20),
        "LOG_LEVEL": flags.log_level,
        "STALL_WARNING_SECONDS": flags.stall_check_warning_time_seconds,
        "TIMEOUT_SECONDS": flags.stall_check_shutdown_time_seconds,
    }
    switches = {
        "TIMELINE_MARK_CYCLES": flags.timeline_mark_cycles,
        "STALL_CHECK_DISABLE": flags.no_stall_check,
    }
    values.update({name: int(is_on) for name, is_on in switches.items() if is_on is not None})
    if flags.no_stall_check:
        values["TIMEOUT_SECONDS"] = 0
    return {f"DISTOPT_{name}": str(value) for name, value in values.items() if value is not None}


def _blame(late: list[int], ranks_on: Mapping[str, int], when: str) -> str:
    host_of = [host for host, count in ranks_on.items() for _ in range(count)]
    names = list(dict.fromkeys(host_of[rank] for rank in late)) if host_of else []
    return (
        f"{len(late)} of the ranks had not started {when}. One host can hold up all, so check each "
        f"of {abridged(names) or 'them'}: `ssh HOST {sys.executable} --version` must work without "
        "a question, and the host must reach this one (see --network-interfaces)."
    )


if __name__ == "__main__":
    sys.exit(main())
