"""What joining a job needs of a store."""

from abc import ABC, abstractmethod
from typing import Any


class Store(ABC):
    """It holds JSON only, so whoever can write to it cannot run code in a rank."""

    #: For the warning of a long wait.
    advice = ""

    @abstractmethod
    def offer(self, own: Any) -> None:
        """Begins a round, in which every rank offers one value."""

    @abstractmethod
    def collect(self, seconds: float) -> list[Any] | None:
        """All of the round's values, unless some are still missing after about `seconds`."""

    def close(self) -> None:  # noqa: B027  (most hold nothing)
        """Once this rank has collected for the last time."""
