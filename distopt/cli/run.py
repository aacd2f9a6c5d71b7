"""`distoptrun`: starts a job with the mpirun of the MPI library that mpi4py loads, or by itself."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.base.wording import abridged
from distopt.cli import hosts
from distopt.cli.flags import START_TIMEOUT_SECONDS, parse
from distopt.cli.installed import show_build
from distopt.cli.library import Library, Mpirun, find_mpirun, load_library
from distopt.cli.mpirun import invocation_of
from distopt.cli.supervisor import Supervisor
from distopt.launching import environments, foreground, starter
from distopt.launching.elastic_job import ElasticJob
from distopt.launching.job import Job
from distopt.launching.output import make_folders, note, standard_streams
from distopt.world.elastic.bounds import Bounds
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
    ranks_on = {} if flags.is_elastic else hosts.place(flags.hosts, flags.hostfile, flags.size)
    flags.size = sum(ranks_on.values()) or flags.size or _elastic_size(flags)
    variables = environments.for_network(flags.network_interfaces or (), flags.tcp)
    variables |= (settings := settings_of(flags))
    # One error here, in place of one on every rank.
    encrypts = read_settings({**os.environ, **settings}).encrypts
    flags.ssh_identity_file = hosts.key_file(flags.ssh_identity_file)
    mpi = _choose_mpi(flags, encrypts)
    if flags.verbose:
        note(
            f"MPI: {mpi[0].name}, from {mpi[0].path}" if mpi else "MPI: none; the network is ZeroMQ"
        )
        listed = ",".join(f"{host}:{count}" for host, count in ranks_on.items())
        unlisted = "this host, or those of the scheduler" if mpi else "this host"
        note(f"{flags.size} ranks on {listed or unlisted}")
        note(f"each runs: {shlex.join([*map('='.join, settings.items()), *flags.command])}")
    has_files = flags.output_filename is not None and not flags.is_elastic
    folders = make_folders(flags.output_filename, flags.size) if has_files else []
    if flags.start_timeout is None:
        # Ranks report their start in their output, which --mpi-args may send elsewhere.
        flags.start_timeout = 0 if flags.mpi_args else START_TIMEOUT_SECONDS
    if mpi:
        return _by_mpirun(mpi[1], flags, ranks_on, variables, folders)
    return _without_mpi(flags, ranks_on, variables, folders)


def _elastic_size(flags: argparse.Namespace) -> int:
    slots = sum(hosts.place(flags.hosts, flags.hostfile, None).values())
    return max(flags.min_np or 1, min(slots, flags.max_np or slots))


def _choose_mpi(flags: argparse.Namespace, encrypts: bool) -> tuple[Library, Mpirun] | None:
    """A library that is there but lacks its mpirun is an error, since the script may use mpi4py."""
    is_wanted = flags.mpi or flags.mpi_args or flags.binding_args
    # mpirun would send the environment, with the secret, in the clear.
    if flags.gloo or flags.is_elastic or (encrypts and not is_wanted):
        return None
    try:
        library = load_library()
    except DistoptError:
        if is_wanted or "MPI4PY_LIBMPI" in os.environ:
            raise
        return None
    return library, find_mpirun(library)


def _by_mpirun(
    mpirun: Mpirun,
    flags: argparse.Namespace,
    ranks_on: Mapping[str, int],
    variables: Mapping[str, str],
    folders: list[Path],
) -> int:
    with tempfile.TemporaryDirectory(prefix="distoptrun-") as scratch:
        invocation = invocation_of(mpirun, flags, ranks_on, variables, Path(scratch))
        if flags.verbose:
            note(f"through: {shlex.join(invocation.command)}")
        supervisor = Supervisor(invocation, flags.size, folders, flags.prefix_output_with_timestamp)
        status = supervisor.run(flags.start_timeout)
    _tell_of_late_ranks(supervisor, status, ranks_on, flags.start_timeout)
    return status


def _without_mpi(
    flags: argparse.Namespace,
    ranks_on: Mapping[str, int],
    variables: Mapping[str, str],
    folders: list[Path],
) -> int:
    has_hosts = flags.hosts or flags.hostfile or flags.host_discovery_script
    if not has_hosts and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
        note("all ranks run on this host. For the job's other nodes, use srun, or name them in -H.")
    ssh = hosts.ssh_words(flags.ssh_port, flags.ssh_identity_file)
    plan = starter.Plan.here(flags.command, shares_cores=flags.binding_args is None)
    streams = standard_streams(None, folders, flags.prefix_output_with_timestamp)
    job: Job
    if flags.is_elastic:
        limits = flags.min_np, flags.max_np, flags.elastic_timeout, flags.reset_limit
        bounds = Bounds.checked(flags.size, *limits)
        where = flags.hosts, flags.hostfile, flags.host_discovery_script, flags.slots_per_host
        pool = hosts.pool_of(bounds, *where, flags.cooldown)
        job = ElasticJob(plan, bounds, pool, variables, streams, ssh, flags.output_filename)
    else:
        job = Job(plan, ranks_on or {"localhost": flags.size}, variables, streams, ssh)
    status = foreground.run(job, flags.start_timeout)
    _tell_of_late_ranks(job, status, ranks_on, flags.start_timeout)
    if status:
        foreground.tell_cause(job)
    return status


def _tell_of_late_ranks(
    job: Supervisor | Job, status: int, ranks_on: Mapping[str, int], start_timeout: float
) -> None:
    late = job.not_started()
    if job.timed_out:
        note(_blame(late, ranks_on, f"after {start_timeout:g} s") + " Or raise --start-timeout.")
    elif status and late and set(ranks_on) - {"localhost"}:
        note(_blame(late, ranks_on, "when the job ended"))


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
