"""The bootstrap on MPI. Nothing else imports mpi4py, and this only once a job needs it."""
