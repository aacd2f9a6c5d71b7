"""How a rank gets its launcher to end the whole job."""

import os

import psutil

from distopt.world.launcher import number_in, offers_pmi

# Where distoptrun sets this variable, a rank tells it of an abort by this line, which it hides.
ANNOUNCE_ABORT = "_DISTOPT_ANNOUNCE_ABORT"
ABORTING = b"\x1edistoptrun: aborting\x1e\n"
# Under distoptrun, the socket of the process that keeps this rank. Its name starts with the pid.
KEEPER = "_DISTOPT_KEEPER"


def abort_announcement() -> bytes:
    return ABORTING if ANNOUNCE_ABORT in os.environ else b""


def leaves_others_waiting() -> bool:
    """Whether the launcher lets the others wait for ever if this rank fails before MPI starts."""
    return _is_child_of_mpich_launcher() or bool(command_to_end_step())


def command_to_end_step() -> list[str] | None:
    """For a task of srun. Not for its child, nor in a step without PMI, whose tasks are apart."""
    is_in_step = {"SLURM_JOB_ID", "SLURM_STEP_ID"} <= os.environ.keys()
    if is_in_step and os.environ.get("SLURM_TASK_PID") == str(os.getpid()) and offers_pmi():
        step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
        return ["scancel", "--signal=KILL", step]
    return None


def connection_to_mpich_launcher() -> int | None:
    """The file descriptor on which it takes commands in PMI's wire protocol."""
    return number_in(os.environ.get("PMI_FD", "")) if "MPI_LOCALNRANKS" in os.environ else None


def _is_child_of_mpich_launcher() -> bool:
    if os.environ.get(KEEPER, "").startswith(f"{os.getppid()}-"):  # which ends as its child does
        return "MPI_LOCALNRANKS" in os.environ
    try:
        return psutil.Process(os.getppid()).name().startswith("hydra_pmi_proxy")
    except psutil.Error:
        return False
