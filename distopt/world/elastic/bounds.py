"""How many ranks an elastic job may have, and where."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distopt.base.checks import check_integer, check_real
from distopt.world.membership import MOST_RANKS
from distopt.world.settings import LONGEST_WAIT_SECONDS

TIMEOUT_SECONDS = 600.0
COOLDOWN_SECONDS = 5.0, 300.0


@dataclass(frozen=True)
class Bounds:
    np: int  # to start with
    min_np: int
    max_np: int
    timeout_seconds: float = TIMEOUT_SECONDS  # of a wait for enough ranks
    reset_limit: int | None = None

    @staticmethod
    def checked(
        np: Any, min_np: Any, max_np: Any, timeout_seconds: Any = None, reset_limit: Any = None
    ) -> "Bounds":
        np = check_integer("np", np, 1, MOST_RANKS)
        seconds = check_real("The elastic timeout", timeout_seconds or TIMEOUT_SECONDS)
        if not 0 < seconds <= LONGEST_WAIT_SECONDS:
            raise ValueError(f"The elastic timeout must be a number of seconds, not {seconds}.")
        return Bounds(
            np,
            np if min_np is None else check_integer("min_np", min_np, 1, np),
            np if max_np is None else check_integer("max_np", max_np, np, MOST_RANKS),
            seconds,
            None if reset_limit is None else check_integer("reset_limit", reset_limit, 0),
        )


@dataclass(frozen=True)
class Pool:
    slots: Mapping[str, int]  # by host
    discover: Callable[[], Mapping[str, int]] | None = None
    cooldown_seconds: Sequence[float] = COOLDOWN_SECONDS  # the first and the longest
