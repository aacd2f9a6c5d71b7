"""`distopt doctor`: what a job would find here, and the remedy for whatever is wrong."""

import itertools
import os
import platform
import shutil
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import distopt
from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.wording import abridged, counted
from distopt.cli import installed
from distopt.cli.bandwidth import DEADLINE_SECONDS, measure, start_trial
from distopt.cli.findings import (
    Finding,
    format_findings,
    from_error,
    problem,
    warning,
)
from distopt.cli.library import Library, find_mpirun, identify, load_library
from distopt.world import lifecycle, segment
from distopt.world.launcher import SRUN, Launcher, find_launcher
from distopt.world.settings import read_settings, unknown_variables
from distopt.world.topology import Place, place_alone


def main() -> int:
    launcher = find_launcher()
    os.environ["DISTOPT_TIMELINE"] = os.environ["HOROVOD_TIMELINE"] = ""  # keeps the user's trace
    findings = _in_job(launcher) if launcher else _alone()
    if findings is None:
        return 0  # or the launcher would end the rank that reports
    grades = Counter(finding.grade for finding in findings)
    summary = f"{counted(grades['problem'], 'problem')}, {counted(grades['warning'], 'warning')}."
    title = f"distopt {distopt.__version__}, Python {platform.python_version()} ({sys.executable})"
    sys.stdout.write(f"{title}\n{format_findings(findings)}{summary}\n")
    sys.stdout.flush()
    return 1 if grades["problem"] else 0


def _alone() -> list[Finding]:
    findings, library = _check_basics(needs_mpi=False)
    if library:
        findings += _check_mpiruns(library)
    else:
        findings.append(Finding("Launcher", "distoptrun starts the ranks itself, or by ssh"))
    is_mpi = library and os.environ.get("DISTOPT_NETWORK", "").strip().lower() != "zeromq"
    others = "; ZeroMQ under torchrun, Ray, `distoptrun --gloo` and the like"
    findings.append(Finding("Network", f"MPI under mpirun{others}" if is_mpi else "ZeroMQ"))
    can_launch = all(finding.grade != "problem" for finding in findings)
    findings += _check_this_host_alone()
    return [*findings, start_trial()] if can_launch else findings


def _in_job(launcher: Launcher) -> list[Finding] | None:
    """None on all ranks but the one that reports."""
    findings, _ = _check_basics(needs_mpi=launcher.speaks_mpi and launcher.name != SRUN)
    if all(finding.grade != "problem" for finding in findings):
        if not read_settings().timeout_seconds:
            os.environ["DISTOPT_TIMEOUT_SECONDS"] = str(DEADLINE_SECONDS)
        try:
            distopt.init()
        except DistoptError as error:
            findings.append(from_error("Launcher", error))
    if not distopt.is_initialized():
        # Any rank may be the only one in trouble, unless the launcher does not match the library.
        if launcher.rank and not (launcher.speaks_mpi and findings[-1].topic == "Launcher"):
            sys.stderr.write(format_findings(f for f in findings if f.grade == "problem"))
        return None if launcher.rank else [*findings, *_check_this_host_alone()]

    place = lifecycle.current_place()
    on_host = list(_check_host(place)) if place.local_rank == 0 else []
    own = (socket.gethostname(), os.sched_getaffinity(0), place.cores, [*findings, *on_host])
    hosts, affinities, shares, by_rank = zip(*distopt.allgather_object(own), strict=True)
    bandwidth = [measure()] if place.size > 1 else []
    if place.rank != 0:
        return None
    return [
        Finding("Launcher", launcher.name + ", which matches the library" * distopt.mpi_enabled()),
        _describe_network(),
        _describe_topology(hosts),
        *_check_cores(affinities, shares),
        *_merge(by_rank, hosts),
        *bandwidth,
    ]


def _describe_network() -> Finding:
    settings = lifecycle.current_world().settings
    if distopt.mpi_enabled() and settings.network != "zeromq":
        return Finding("Network", "MPI")
    return Finding("Network", f"ZeroMQ, {'' if settings.encrypts else 'not '}encrypted")


def _check_basics(needs_mpi: bool) -> tuple[list[Finding], Library | None]:
    findings, library = [], None
    try:
        read_settings()
    except DistoptError as error:
        findings.append(problem("Settings", str(error), "Correct the variable, or unset it."))
    else:
        if unknown := unknown_variables():
            findings.append(warning("Settings", unknown, "Correct their names, or unset them."))
    try:
        library = load_library()
        findings.append(Finding("MPI", f"{library.name} ({library.path})"))
    except DistoptError as error:
        is_wanted = needs_mpi or "MPI4PY_LIBMPI" in os.environ
        findings.append(from_error("MPI", error) if is_wanted else Finding("MPI", "none installed"))
    return findings, library


def _check_mpiruns(library: Library) -> Iterator[Finding]:
    try:
        own = find_mpirun(library)
    except DistoptError as error:
        found = from_error("Launcher", error)
        yield warning(found.topic, found.text, found.remedy) if shutil.which("srun") else found
        return
    yield Finding("Launcher", f"{own.path} matches the library; distoptrun uses it")
    if path := shutil.which("mpirun"):
        plain = identify(path)
        if (plain.family, plain.version) != (own.family, own.version):
            kind = f"{plain.family} {plain.version}" if plain.family else "an unknown MPI"
            text = f"`mpirun` is {path}, of {kind}, which does not match the library"
            yield warning("Launcher", text, f"Start jobs with distoptrun or {own.path}.")


def _check_this_host_alone() -> Iterator[Finding]:
    place, hosts = place_alone()
    yield Finding("Topology", f"this process alone, on {hosts[0]}")
    yield from _check_cores([os.sched_getaffinity(0)], [place.cores])
    yield from _check_host(place)


def _describe_topology(hosts: Sequence[str]) -> Finding:
    ranks_on = Counter(hosts)
    listed = abridged([f"{host}:{count}" for host, count in ranks_on.items()])
    text = f"{counted(len(hosts), 'rank')} on {counted(len(ranks_on), 'host')} ({listed})"
    return Finding("Topology", f"{text}; transport: {lifecycle.current_world().transport}")


def _check_cores(affinities: Sequence[set[int]], shares: Sequence[float]) -> Iterator[Finding]:
    bindings = [f"rank {rank} on {_ranges(cpus)}" for rank, cpus in enumerate(affinities)]
    yield Finding("Core binding", f"{abridged(bindings)}; this host has {os.cpu_count()} CPUs")
    least, threads = min(shares), os.environ.get("OMP_NUM_THREADS", "")
    if least < 1:
        text = f"rank {shares.index(least)} has {least:.2g} of a core"
        yield warning("Core binding", text, "Start fewer ranks on a host, or give them more cores.")
    elif threads.isdecimal() and int(threads) > least:
        text = f"OMP_NUM_THREADS is {threads}, but a rank has cores for {int(least)}"
        yield warning("Core binding", text, "Lower or unset it, or give the ranks more cores.")


def _check_host(place: Place) -> Iterator[Finding]:
    yield from _check_idle_cores(place)
    yield _check_shared_memory(max(2, place.local_size))
    *_, widest = _core.instruction_sets()
    if widest == "baseline" and platform.machine() == "x86_64":
        remedy = "Reductions are slower. In a virtual machine, pass the host's processor through."
        yield warning("Vectors", "baseline: the processor lacks AVX2 or F16C", remedy)
    else:
        yield Finding("Vectors", f"{widest} instructions")
    versions = installed.framework_versions()
    yield from installed.check_frameworks(versions)
    build = installed.probe_torch() if "PyTorch" in versions else None
    yield installed.check_nccl(build, place.local_size)
    yield from installed.check_gpu_route(versions, build)


def _check_idle_cores(place: Place) -> Iterator[Finding]:
    """Open MPI binds the ranks of a small job to one core each, and Slurm does unless asked."""
    own, present = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    if place.size > 1 and own <= 2 and 2 * own * place.local_size <= present:
        text = f"the ranks are bound to about {own * place.local_size} of {present} CPUs"
        remedy = "Use distoptrun, `mpirun --bind-to none` or `srun --cpus-per-task=N`."
        yield warning("Core binding", text, remedy)


def _check_shared_memory(ranks: int) -> Finding:
    needed = _core.shared_segment_bytes(ranks)
    remedy = (
        "Make room there; in Docker, pass --shm-size. Until then the network carries the tensors."
    )
    try:
        free = shutil.disk_usage(segment.DIRECTORY).free
    except OSError as error:
        return warning(segment.DIRECTORY, str(error.strerror), remedy)
    if not os.access(segment.DIRECTORY, os.W_OK):
        return warning(segment.DIRECTORY, "not writable", "Mount it for writing, with mode 1777.")
    text = f"{free / 2**20:,.1f} MiB free; {ranks} ranks need {needed / 2**20:.1f} MiB"
    if free < needed:
        return warning(segment.DIRECTORY, text, remedy)
    return Finding(segment.DIRECTORY, text)


def _merge(by_rank: Sequence[list[Finding]], hosts: Sequence[str]) -> Iterator[Finding]:
    """Rank 0's findings, and those of other hosts that call for attention."""
    yield from by_rank[0]
    others: dict[Finding, dict[str, None]] = {}
    for host, findings in zip(hosts, by_rank, strict=True):
        for finding in findings:
            if finding.grade != "ok" and finding not in by_rank[0]:
                others.setdefault(finding, {})[host] = None
            elif finding.topic in ("MPI", "Frameworks") and finding not in by_rank[0]:
                text, remedy = f"not as on rank 0: {finding.text}", "Install the same on all hosts."
                others.setdefault(warning(finding.topic, text, remedy), {})[host] = None
    for finding, where in others.items():
        text = f"on {abridged(list(where))}: {finding.text}"
        yield Finding(finding.topic, text, finding.grade, finding.remedy)


def _ranges(numbers: set[int]) -> str:
    """As in `0-3,8`."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ends = ((run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ends)
