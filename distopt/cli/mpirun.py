"""Says what the flags ask for in the words of Hydra or of Open MPI."""

import argparse
import os
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.cli.hosts import ssh_words
from distopt.cli.library import OPEN_MPI, Mpirun
from distopt.launching import environments, starter
from distopt.world.aborting import ANNOUNCE_ABORT

# Open MPI passes these on by itself, or sets them for each host.
_LEFT_TO_OPEN_MPI = re.compile(r"(OMPI|PMIX|PRTE|SLURMD?)_\w+|DISPLAY")
_BINDING_FLAGS = re.compile(r"--?(bind|cpu-?set|cpu-list|cpus-per|rankfile|rf$)|.*:pe=", re.I)
_PLAIN_PATH = re.compile(r"[\w/.+@,-]+", re.ASCII)


@dataclass(frozen=True)
class Invocation:
    command: list[str]
    environment: dict[str, str]
    tag: re.Pattern[bytes]  # what mpirun puts before a rank's output; its group is the rank
    is_open_mpi: bool


def invocation_of(
    mpirun: Mpirun,
    flags: argparse.Namespace,
    hosts: Mapping[str, int],
    settings: Mapping[str, str],
    scratch: Path,
) -> Invocation:
    """With no `hosts`, mpirun uses this host or the scheduler's. Files go into `scratch`."""
    extra = [*(flags.binding_args or []), *flags.mpi_args]
    user_binds = flags.binding_args is not None or any(map(_BINDING_FLAGS.match, extra))
    plan = starter.Plan.here(
        flags.command,
        is_mpi=True,
        shares_cores=not user_binds and not {"HYDRA_BINDING", "I_MPI_PIN"} & set(os.environ),
        interfaces=flags.network_interfaces or [],
        is_open_mpi=mpirun.family == OPEN_MPI,
    )
    environment = environments.for_ranks({**settings, **plan.to_environment()})
    ssh, hostfile = _ssh_arguments(flags, scratch), scratch / "hosts"
    if plan.is_open_mpi:
        is_old = int(mpirun.version.partition(".")[0] or 0) < 5
        words = _open_mpi_words(environment, flags, ssh, is_old)
        words += [] if user_binds else ["--bind-to", "none"]
        hostfile.write_text("".join(f"{host} slots={count}\n" for host, count in hosts.items()))
        words += ["--hostfile", str(hostfile)] if hosts else []
        tag = rb"\[[^\s,\[]+,(\d+)\]<std(?:out|err)>:" + (b"" if is_old else b" ")
    else:
        mark = f"distoptrun-{os.urandom(4).hex()}"
        words = ["-prepend-pattern", f"[{mark},%r]", *_hydra_words(environment, flags, ssh)]
        hostfile.write_text("".join(f"{host}:{count}\n" for host, count in hosts.items()))
        words += ["-f", str(hostfile)] if hosts else []
        tag = rf"\[{mark},(\d+)\]".encode()
    command = [mpirun.path, *words, *extra, "-n", str(flags.size), *starter.command()]
    return Invocation(command, environment, re.compile(tag), plan.is_open_mpi)


def _hydra_words(environment: dict[str, str], flags: argparse.Namespace, ssh: str) -> list[str]:
    """Also adds Hydra's variables. It sends the whole environment over its own connections."""
    words = []
    # Intel MPI and MVAPICH would bind ranks themselves, and the latter then refuses threads.
    environment.setdefault("I_MPI_PIN", "off")
    environment.setdefault("MV2_ENABLE_AFFINITY", "0")
    if "SLURM_JOB_ID" in environment:  # Hydra then starts its proxies with srun
        environment["SLURM_MPI_TYPE"] = "none"  # MPICH refuses to choose between two PMIs
        if "SLURM_STEP_ID" in environment:  # srun would wait for the cores that this step holds
            environment.setdefault("SLURM_OVERLAP", "1")
    if ssh:
        for name in ("HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"):
            environment[name] = f"{ssh} {environment.get(name, '')}".strip()
        words += ["-bootstrap", "ssh"]
    if flags.network_interfaces:
        words += ["-iface", flags.network_interfaces[0]]
    return words


def _open_mpi_words(
    environment: dict[str, str], flags: argparse.Namespace, ssh: str, is_old: bool
) -> list[str]:
    """Also adds Open MPI's parameters, as variables, so that --mpi-args can override them."""
    words = ["--allow-run-as-root", "--oversubscribe", "--tag-output"]
    environment[ANNOUNCE_ABORT] = "1"
    overridden = {word.partition("=")[0] for word in flags.mpi_args if "=" in word}
    for name in sorted(environment.keys() - overridden):
        if not _LEFT_TO_OPEN_MPI.fullmatch(name) and not re.search(r"^-|^:$|\*$", name):
            words += ["-x", name]  # the value stays off the command line
    runtime, remote = ("OMPI_MCA_", "rsh") if is_old else ("PRTE_MCA_", "ssh")
    forwarded = (signal.SIGUSR1, *starter.SUBSTITUTES.values())
    environment[f"{runtime}ess_base_forward_signals"] = ",".join(f"{n:d}" for n in forwarded)
    if ssh:
        name = f"{runtime}plm_{remote}_args"
        environment[name] = f"{ssh} {environment.get(name, '')}".strip()
        environment[f"{runtime}plm"] = remote
    # Otherwise hosts log in to each other, and each would need the key.
    environment.setdefault(f"{runtime}plm_{remote}_no_tree_spawn", "1")
    if interfaces := ",".join(flags.network_interfaces or []):
        environment["OMPI_MCA_btl_tcp_if_include"] = interfaces
        control = "OMPI_MCA_oob_tcp_if_include" if is_old else "PRTE_MCA_prte_if_include"
        environment[control] = interfaces
    if flags.tcp:
        environment.update(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,vader,tcp")
    return words


def _ssh_arguments(flags: argparse.Namespace, scratch: Path) -> str:
    """Launchers split these at spaces, and know no quotes."""
    if key := flags.ssh_identity_file:
        if not _PLAIN_PATH.fullmatch(str(key)):
            (scratch / "key").symlink_to(key)
            key = scratch / "key"
        if not _PLAIN_PATH.fullmatch(str(key)):
            raise DistoptError("mpirun cannot pass on the path of -i. Set TMPDIR to a plain path.")
    return " ".join(ssh_words(flags.ssh_port, key))
