"""Errors that are both distopt's and TensorFlow's, since programs catch either."""

import re
from typing import Any

import tensorflow as tf

from distopt.base import errors

_TEXT = re.compile(
    r"((?:Mismatch|Stall|PeerLost|Distopt|Value)Error): (.*?)(?: \[Op:\w+\].*)?$", re.DOTALL
)


class _Both(Exception):
    ag_pass_through = True  # or AutoGraph would make it a StagingError
    _code: int

    def __init__(self, *args: Any) -> None:
        """Takes a message, or the arguments of an `OpError`: Keras rebuilds errors both ways."""
        node, op, message = args[:3] if len(args) > 1 else (None, None, *args)
        tf.errors.OpError.__init__(self, node, op, message, self._code)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class DistoptError(_Both, tf.errors.FailedPreconditionError, errors.DistoptError):  # type: ignore[misc]
    _code = tf.errors.FAILED_PRECONDITION


class MismatchError(DistoptError, errors.MismatchError):
    pass


class PeerLostError(DistoptError, errors.PeerLostError):
    pass


class StallError(_Both, tf.errors.DeadlineExceededError, errors.StallError):  # type: ignore[misc]
    _code = tf.errors.DEADLINE_EXCEEDED


class ArgumentError(_Both, tf.errors.InvalidArgumentError, ValueError):  # type: ignore[misc]
    _code = tf.errors.INVALID_ARGUMENT


_TWINS: dict[type, type[_Both]] = {
    errors.DistoptError: DistoptError,
    errors.MismatchError: MismatchError,
    errors.PeerLostError: PeerLostError,
    errors.StallError: StallError,
    ValueError: ArgumentError,
}


def twin_of(error: Exception) -> Exception | None:
    """For one of distopt's errors, or for one of TensorFlow's that an op of distopt has caused."""
    if type(error) in _TWINS:
        return _TWINS[type(error)](str(error)).with_traceback(error.__traceback__)
    is_plain = isinstance(error, tf.errors.OpError) and not isinstance(error, _Both)
    if is_plain and (ours := _TEXT.search(str(error))):
        return next(twin for kind, twin in _TWINS.items() if kind.__name__ == ours[1])(ours[2])
    return None
