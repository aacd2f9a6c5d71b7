"""`horovod.common.exceptions`."""

from distopt.base.errors import HorovodInternalError

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HostsUpdatedInterrupt(RuntimeError):
    """Never raised: a job's hosts do not change."""


class HorovodVersionMismatchError(ImportError):
    """Never raised: distopt is not built against any version of a framework."""
