"""What each rank of `launch` runs."""

import json
import sys

from distopt.launching import tasks
from distopt.world import agent_line


def main() -> None:
    agent_line.send("task")
    # The caller's modules must be found before anything is unpickled.
    sys.path[:], call = json.loads(agent_line.receive(None))
    try:
        function, args, kwargs = tasks.unpack(call)
        agent_line.send("outcome", tasks.pack(function(*args, **kwargs)))
    except Exception as error:
        agent_line.send("outcome", *tasks.pack_error(error))
        raise
