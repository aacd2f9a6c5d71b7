"""The errors that distopt raises. A wrong argument raises `ValueError` or `TypeError` instead."""

from distopt import _core


class DistoptError(RuntimeError):
    """Something cannot be done right. The message names the cause and the remedy."""


class MismatchError(DistoptError):
    """Ranks disagree on a collective.

    Every rank gets this error, no tensor was changed, and the job can go on.
    """


class StallError(DistoptError):
    """Some ranks did not arrive before the deadline.

    The job cannot communicate any more, and fails when this process exits.
    """


class PeerLostError(DistoptError):
    """Another rank was killed, has crashed, or is cut off.

    In an elastic job, `elastic.run` catches it and goes on. Any other job fails.
    """


# Horovod's name for it.
HorovodInternalError = PeerLostError

_core.set_error_types(DistoptError, MismatchError, StallError, PeerLostError)
