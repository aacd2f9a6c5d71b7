#!/bin/bash
# Submit it from the repository's root, with distopt's environment active:
#
#     sbatch examples/digits.sbatch
#     sbatch --nodes=4 --ntasks-per-node=8 --cpus-per-task=6 examples/digits.sbatch --epochs 30
#
#SBATCH --job-name=digits
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=00:10:00
set -euo pipefail

# srun must offer the interface that the MPI library speaks: PMIx for Open MPI, PMI-2 for MPICH.
interface=pmi2
if python -m mpi4py --mpi-lib-version | grep --text "^Open MPI" >/dev/null; then
  interface=pmix
fi

# A rank that is stuck then ends the job, and does not use up its time.
export DISTOPT_TIMEOUT_SECONDS=${DISTOPT_TIMEOUT_SECONDS:-300}

# Some versions of srun do not inherit --cpus-per-task.
srun --mpi="$interface" --cpus-per-task="$SLURM_CPUS_PER_TASK" python examples/digits.py "$@"
