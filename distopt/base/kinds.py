"""The kinds of collective: the values of Kind in csrc/engine/request.h."""

ALLREDUCE, BROADCAST, ALLGATHER, REDUCESCATTER, ALLTOALL, BARRIER = range(6)
