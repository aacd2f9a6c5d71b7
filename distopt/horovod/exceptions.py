"""`horovod.common.exceptions`."""

from distopt.base.errors import HorovodInternalError
from distopt.elastic import HostsUpdatedInterrupt

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]


class HorovodVersionMismatchError(ImportError):
    """Never raised: distopt is not built against any version of a framework."""
