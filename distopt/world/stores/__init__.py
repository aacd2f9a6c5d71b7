"""Where the ranks of a job without MPI tell each other their addresses."""
