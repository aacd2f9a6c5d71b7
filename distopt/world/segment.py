"""Gives the ranks of one host a segment of shared memory."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator

from distopt import _core
from distopt.base.log import logger
from distopt.world.bootstrap import Bootstrap

DIRECTORY = "/dev/shm"
PROCESSES = "/proc"
NO_SEGMENT = -1


@contextlib.contextmanager
def open_segment(job: Bootstrap, local: Bootstrap) -> Iterator[int]:
    """Yields the file descriptor of the host's segment on all of `local`, or `NO_SEGMENT` on all.

    All of `job` call this. The space is reserved now, because touching a page that a full /dev/shm
    cannot supply is a bus error. The file loses its name at once, so no crash leaves it behind, and
    the others open it through /proc. Ranks that cannot see each other there, as in containers of
    their own, share a file that keeps its name until all have opened it.
    """
    size = _core.shared_segment_bytes(local.size)
    descriptor, problem = NO_SEGMENT, None
    with contextlib.ExitStack() as until_mapped:
        for keeps_name in (False, True) if local.size > 1 else ():
            until_mapped.close()
            descriptor, problem = _share_file(local, size, keeps_name, until_mapped)
            if not problem:
                break
        problems = job.allgather(problem and (socket.gethostname(), size, problem))
        if job.rank == 0:
            _warn(list(dict.fromkeys(each for each in problems if isinstance(each, tuple))))
        yield NO_SEGMENT if problem else descriptor


def _share_file(
    local: Bootstrap, size: int, keeps_name: bool, until_mapped: contextlib.ExitStack
) -> tuple[int, str | None]:
    descriptor, problem, path, identity = NO_SEGMENT, None, "", None
    with contextlib.ExitStack() as until_opened:
        try:
            if local.rank == 0:
                path = f"{DIRECTORY}/distopt-{secrets.token_hex(12)}"
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                until_mapped.callback(os.close, descriptor)
                until_opened.callback(os.unlink, path)
                if not keeps_name:
                    until_opened.close()
                    path = f"{PROCESSES}/{os.getpid()}/fd/{descriptor}"
                os.posix_fallocate(descriptor, 0, size)
                identity = _identity(descriptor)
        except OSError as error:
            problem = error.strerror
        problem, path, identity = local.allgather((problem, path, identity))[0]
        try:
            if local.rank != 0 and not problem:
                if _identity(path) == identity:
                    descriptor = os.open(path, os.O_RDWR)
                    until_mapped.callback(os.close, descriptor)
                else:
                    problem = f"local rank {local.rank} sees another file"
        except OSError as error:
            problem = f"{error.strerror} on local rank {local.rank}"
        return descriptor, next(filter(None, local.allgather(problem)), None)


def _identity(file: int | str) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_dev, status.st_ino


def _warn(problems: list[tuple[str, int, str]]) -> None:
    if not problems:
        return
    host, size, problem = problems[0]
    logger.warning(
        "cannot reserve %.1f MiB in %s on %s%s (%s), so the network carries the tensors there, "
        "more slowly. Make room; in Docker, pass --shm-size.",
        size / 2**20,
        DIRECTORY,
        host,
        f" and {len(problems) - 1} more of the hosts" if len(problems) > 1 else "",
        problem,
    )
