"""The store of distopt's own launcher."""

from typing import Any

from distopt.base.errors import DistoptError
from distopt.world import agent_line
from distopt.world.store import Store


class AgentStore(Store):
    def offer(self, own: Any) -> None:
        agent_line.send("offer", own)

    def collect(self, seconds: float) -> list[Any] | None:
        if isinstance(answer := agent_line.receive(seconds), str):
            raise DistoptError(answer)
        return None if answer is None else list(answer)
