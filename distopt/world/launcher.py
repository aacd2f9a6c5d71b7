"""Recognises the program that started this process, mostly from the variables that it sets."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from distopt.world import agent_line
from distopt.world.store import Store

ELASTIC = "_DISTOPT_ELASTIC"


@dataclass(frozen=True)
class Launcher:
    name: str
    size: int | None
    remedy: str
    rank: int | None = None
    speaks_mpi: bool = True
    open_store: Callable[[], Store] | None = None  # where the launcher brings its own
    ask_coordinator: Callable[..., Any] | None = None  # in an elastic job


OWN, SRUN, RAY_TRAIN, SPAWN = "distoptrun", "srun", "Ray Train", "torch.multiprocessing.spawn"

_USE_OWN_MPIRUN = (
    "Start the job with the mpirun of the MPI library that mpi4py loads (for the `mpich` extra, "
    "the one in the environment's bin folder), or choose the launcher's library by setting "
    "MPI4PY_LIBMPI to its path."
)
_USE_PMI = (
    "Pass srun the interface that this MPI library speaks: `--mpi=pmix` for Open MPI, "
    "`--mpi=pmi2` for MPICH (`srun --mpi=list` shows what the cluster has)."
)
_SET_VARIABLES = (
    "Give each process its RANK, from 0 to WORLD_SIZE - 1, and all the same WORLD_SIZE, "
    "MASTER_ADDR and MASTER_PORT. For a job of one, unset WORLD_SIZE."
)
_IMPORT_IN_PARENT = (
    "Import distopt before you call spawn, at the top of the script, and call init() in the "
    "function that you spawn."
)
_OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
_MVAPICH_SIZE = "MV2_COMM_WORLD_SIZE"

# Innermost first: mpirun inside a Slurm step sees the variables of both.
# Each row: the variables that mark the launcher and hold the size and the rank; name; remedy.
_LAUNCHERS = (
    ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", "torchrun", _SET_VARIABLES),
    (_OPEN_MPI_SIZE, _OPEN_MPI_SIZE, "OMPI_COMM_WORLD_RANK", "Open MPI's mpirun", _USE_OWN_MPIRUN),
    ("MPI_LOCALNRANKS", "PMI_SIZE", "PMI_RANK", "MPICH's mpirun", _USE_OWN_MPIRUN),
    (_MVAPICH_SIZE, _MVAPICH_SIZE, "MV2_COMM_WORLD_RANK", "MVAPICH's mpirun", _USE_OWN_MPIRUN),
    (agent_line.VARIABLE, "HOROVOD_SIZE", "HOROVOD_RANK", OWN, "Leave its variables as they are."),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "flux", _USE_OWN_MPIRUN),
    ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", SRUN, _USE_PMI),
    *(
        (marker, "PMI_SIZE", marker, "an MPI launcher", _USE_OWN_MPIRUN)
        for marker in ("PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
    ),
    *(
        (marker, "PMI_SIZE", "PMI_ID", "an MPI launcher", _USE_OWN_MPIRUN)
        for marker in ("PMI_FD", "PMI_PORT")
    ),
)
_assigned: Launcher | None = None


def assign(launcher: Launcher) -> None:
    """For a launcher whose code runs in the rank's own process."""
    global _assigned
    _assigned = launcher


def find_launcher(environment: Mapping[str, str] = os.environ) -> Launcher | None:
    """None for a plain `python script.py`."""
    if _assigned and _assigned.name != SPAWN:
        return _assigned
    if ray_train := _ray_train():
        return ray_train
    outer, described = _by_marker(environment), torch_group() or _by_variables(environment)
    if spawned := _assigned or _spawned_unseen():
        # A script that spawns on each of several hosts numbers the workers itself.
        if described and described.size != 1:
            return described
        if outer and outer.size != 1:
            remedy = f"{outer.name} has started others too. {_SET_VARIABLES}"
            return Launcher(SPAWN, None, remedy, speaks_mpi=False)
        return spawned
    # A scheduler's step of one task may be a shell, from which jobs and plain scripts are started.
    # Its PMI may not be the library's, and serves only the first process that connects.
    if outer is None or (outer.size == 1 and outer.name in (SRUN, "flux")):
        return described
    return described if outer.size == 1 and described and described.size != 1 else outer


def torch_group() -> Launcher | None:
    """The script's own default process group, if it has made one."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    return Launcher("torch.distributed", dist.get_world_size(), "", dist.get_rank(), False)


def _by_marker(environment: Mapping[str, str]) -> Launcher | None:
    for marker, size_variable, rank_variable, name, remedy in _LAUNCHERS:
        if marker in environment:
            size, rank = environment.get(size_variable, ""), environment.get(rank_variable, "")
            speaks_mpi = offers_pmi() if name == SRUN else name not in (OWN, "torchrun")
            ask = agent_line.ask if name == OWN and ELASTIC in environment else None
            return Launcher(name, number_in(size), remedy, number_in(rank), speaks_mpi, None, ask)
    return None


def _by_variables(environment: Mapping[str, str]) -> Launcher | None:
    size, rank = (environment.get(name, "").strip() for name in ("WORLD_SIZE", "RANK"))
    if size == "1" or not (size or (number_in(rank) and "MASTER_ADDR" in environment)):
        return None
    name = "a launcher that sets RANK and WORLD_SIZE"
    return Launcher(name, number_in(size), _SET_VARIABLES, number_in(rank), speaks_mpi=False)


def _spawned_unseen() -> Launcher | None:
    """Its parent had not imported distopt, so nothing tells how many workers there are."""
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", "") != SPAWN:
        return None
    return Launcher(SPAWN, None, _IMPORT_IN_PARENT, speaks_mpi=False)


def _ray_train() -> Launcher | None:
    if (train := sys.modules.get("ray.train")) is None:
        return None
    try:
        context = train.get_context()
        size, rank = context.get_world_size(), context.get_world_rank()
    except (RuntimeError, DeprecationWarning):  # outside a worker, where its version 1 says 1
        return None
    return Launcher(RAY_TRAIN, size, "", rank, speaks_mpi=False) if size > 1 else None


def is_on_one_host() -> bool:
    """Whether the launcher says that it has started all ranks here."""
    found = find_launcher()
    # srun's lists the tasks of each node, so it is a plain number only for one.
    names = {SRUN: "SLURM_STEP_TASKS_PER_NODE", "Open MPI's mpirun": "OMPI_COMM_WORLD_LOCAL_SIZE"}
    names["MPICH's mpirun"] = "MPI_LOCALNRANKS"
    return bool(
        found and os.environ.get(names.get(found.name, "LOCAL_WORLD_SIZE")) == str(found.size)
    )


def number_in(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None


def offers_pmi() -> bool:
    return any(name in os.environ for name in ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_RANK"))
