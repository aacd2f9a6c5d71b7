"""Jobs without MPI, under each launcher that can start one."""
