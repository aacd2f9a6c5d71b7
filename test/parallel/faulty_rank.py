"""A rank that checks collectives for ever, while one of the ranks meets a fault inside one.

Arguments: the fault, the victim's rank, a seed, and the deadline in seconds or 0.
"""

import itertools
import os
import queue
import random
import signal
import sys
import threading
import time

import numpy as np

import distopt

fault, victim, seed, deadline = sys.argv[1], *map(int, sys.argv[2:])
if os.environ.get("DISTOPT_TRANSPORT") == "torch":
    from torch import from_numpy as tensor_of

    import distopt.torch as dist
else:
    dist, tensor_of = distopt, np.asarray

SIGNALS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGSTOP,
    "exception": signal.SIGALRM,
    "ctrl-c": signal.SIGINT,
}
LENGTHS = (12, 12_000, 1_200_000)  # one step, a few, and a pipeline

# Each collective, and its result on a rank from the inputs of all.
COLLECTIVES = {
    "allreduce": (
        lambda x, name: dist.allreduce_(x, name=name, op=dist.Sum),
        lambda inputs, rank: sum(inputs),
    ),
    "allreduce_async": (
        lambda x, name: dist.synchronize(dist.allreduce_async(x, name=name, op=dist.Sum)),
        lambda inputs, rank: sum(inputs),
    ),
    "broadcast": (lambda x, name: dist.broadcast(x, 1, name=name), lambda inputs, rank: inputs[1]),
    "allgather": (
        lambda x, name: dist.allgather(x, name=name),
        lambda inputs, rank: np.concatenate(inputs),
    ),
    "reducescatter": (
        lambda x, name: dist.reducescatter(x, name=name, op=dist.Sum),
        lambda inputs, rank: np.split(sum(inputs), len(inputs))[rank],
    ),
    "alltoall": (
        lambda x, name: dist.alltoall(x, name=name),
        lambda inputs, rank: np.concatenate([np.split(x, len(inputs))[rank] for x in inputs]),
    ),
}


def say(text):
    os.write(1, f"{text}\n".encode())


def raise_injected(*_):
    raise ArithmeticError("injected")


class Saboteur(threading.Thread):
    """Gets the GIL when a collective lets go of it, and strikes if that outlasts a delay."""

    def __init__(self):
        super().__init__(daemon=True)
        self.delays, self.running = queue.SimpleQueue(), None

    def run(self):
        while True:
            time.sleep(self.delays.get())
            if self.running:
                say(f"fault at {time.time()} in {self.running}")
                return os.kill(os.getpid(), SIGNALS[fault])


def join():
    """The deadline is not meant for the start of Python, MPI and the framework."""
    dist.init()
    dist.allreduce(tensor_of(np.ones(1)))
    if deadline:
        dist.shutdown()
        os.environ["DISTOPT_TIMEOUT_SECONDS"] = str(deadline)
        dist.init()
    say(f"rank {dist.rank()} is ready")
    while not os.path.exists("go"):
        time.sleep(0.02)


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, raise_injected)
    join()
    rank, size, dice = dist.rank(), dist.size(), random.Random(seed)
    kind, length = list(COLLECTIVES)[seed % len(COLLECTIVES)], dice.choice(LENGTHS)
    call, result_of = COLLECTIVES[kind]
    first_try, seconds, saboteur = dice.randint(2, 6), 0, Saboteur()
    saboteur.start()
    for step in itertools.count():
        # Every step and rank has other values, so that stale or partial data show.
        inputs = [np.arange(length, dtype=np.int32) * (r + 1) + step for r in range(size)]
        tensor, expected = tensor_of(inputs[rank].copy()), result_of(inputs, rank)
        if rank == victim and step == first_try and fault == "cut":
            say("cut the link")
        elif rank == victim and step >= first_try and fault != "cut":
            saboteur.delays.put(seconds * dice.random())
        begin, saboteur.running = time.perf_counter(), kind
        try:
            result = call(tensor, "checked")
        except BaseException as error:
            say(f"rank {rank} got {type(error).__name__}: {error}")
            raise
        seconds, saboteur.running = time.perf_counter() - begin, None
        if not np.array_equal(result, expected):
            say(f"WRONG RESULT on rank {rank} in step {step}")


main()
