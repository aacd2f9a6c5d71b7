"""Wraps an optimizer, for `DistributedOptimizer`, `load_model` and pickles alike."""

from collections.abc import Sequence
from typing import Any

from distopt.keras import hooks
from distopt.keras.families.conversion import convert, family_of
from distopt.keras.settings import Settings
from distopt.traced.arguments import Local, check_local


def distribute(
    optimizer: Any, settings: Settings, attached: Sequence[Any] = (), local: Local | None = None
) -> Any:
    """Pickles of the first release name this function, with its first two arguments."""
    hooks.install(family_of(optimizer).library)
    return convert(optimizer, settings, attached, local)


def _restore_optimizer(optimizer: Any, arguments: dict[str, Any], *local: list[Any]) -> Any:
    """Pickles name this function and its arguments, by way of the package."""
    copied = check_local(local)._replace(is_copied=True)
    return distribute(optimizer, Settings(**arguments), local=copied)


_restore_optimizer.__module__ = "distopt.keras"
