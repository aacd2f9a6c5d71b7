"""Starts the ranks of a job without MPI: for `distoptrun`, for `launch`, and inside `mp.spawn`."""
