"""Placeholders for the parts of Horovod that distopt lacks. They can be imported, but not used."""

from typing import Any, Final, NoReturn

from distopt.base.errors import DistoptError

SESSIONS: Final = (
    "tf.compat.v1 sessions, or their hooks and optimizers. Run eagerly or in a tf.function, with "
    "DistributedGradientTape or a Keras optimizer, and call broadcast_variables()."
)


class NotOfferedError(DistoptError, NotImplementedError):
    """The program uses a part of Horovod that distopt does not have."""


class _Missing(type):
    """A class, so that a program may derive from it or name it in an annotation."""

    _refusal: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotOfferedError(
            f"{cls.__name__} cannot be used: distopt does not offer {cls._refusal}"
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{cls.__name__} has no attribute {name!r}")
        return placeholder(f"{cls.__name__}.{name}", cls._refusal)


def placeholder(name: str, refusal: str) -> Any:
    """Raises when it, or any attribute of it, is called. `refusal` ends "does not offer ..."."""
    return _Missing(name, (), {"_refusal": refusal, "__doc__": f"distopt does not offer {refusal}"})
