"""Gives the ranks of one host a segment of shared memory."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distopt import _core
from distopt.log import logger

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

DIRECTORY = "/dev/shm"
NO_SEGMENT = -1


@contextlib.contextmanager
def open_segment(comm: Intracomm) -> Iterator[int]:
    """Yields the segment's file descriptor on all ranks, or `NO_SEGMENT` on all.

    The space is reserved now, because touching a page that a full /dev/shm cannot supply is a bus
    error. The name is removed as soon as all have opened it, so no crash leaves a file behind.
    """
    size = _core.shared_segment_bytes(comm.size)
    path = comm.bcast(f"{DIRECTORY}/distopt-{secrets.token_hex(12)}")
    descriptor, problem = NO_SEGMENT, None
    with contextlib.ExitStack() as until_mapped:
        with contextlib.ExitStack() as until_opened:
            try:
                if comm.rank == 0:
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    until_mapped.callback(os.close, descriptor)
                    until_opened.callback(os.unlink, path)
                    os.posix_fallocate(descriptor, 0, size)
            except OSError as error:
                problem = error.strerror
            problem = comm.bcast(problem)
            try:
                if comm.rank != 0 and not problem:
                    descriptor = os.open(path, os.O_RDWR)
                    until_mapped.callback(os.close, descriptor)
            except OSError as error:
                problem = f"{error.strerror} on rank {comm.rank}"
            problem = next(filter(None, comm.allgather(problem)), None)
        if problem and comm.rank == 0:
            logger.warning(
                "cannot reserve %.1f MiB in %s (%s), so MPI carries the tensors, more slowly. "
                "Make room there; in Docker, pass --shm-size.",
                size / 2**20,
                DIRECTORY,
                problem,
            )
        yield NO_SEGMENT if problem else descriptor
