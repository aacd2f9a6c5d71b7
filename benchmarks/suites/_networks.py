"""The same engine on ZeroMQ and on MPI, in one job."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.distributed

import distopt
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row
from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.world.group import Group
from distopt.world.lifecycle import current_world

_SIZES = {"1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "32 MiB": 32 << 20}
_ON_MPI, _ENCRYPTED = "distopt on MPI", "with encryption"


def _allreduce(group: Group, array: np.ndarray) -> Callable[[], None]:
    return lambda: group.engine.run(_core.Request(ALLREDUCE, [array], None, "", distopt.Sum))


def compare(target: float) -> Iterator[Row]:
    distopt.init()
    world = current_world()
    assert world.bootstrap
    groups = {_ON_MPI: world}
    for name, encrypts in (("distopt", False), (_ENCRYPTED, True)):
        settings = dataclasses.replace(world.settings, network="zeromq", encrypts=encrypts)
        groups[name] = Group.connect(world.bootstrap, settings)
    with process_group():
        for case, nbytes in _SIZES.items():
            array = np.zeros(nbytes // 4, np.float32)
            calls = {name: _allreduce(group, array) for name, group in groups.items()}
            calls["Gloo"] = partial(torch.distributed.all_reduce, torch.from_numpy(array))
            timings = interleave(
                {
                    f"{name}: {pinned}": Contender(call, pinned)
                    for name, call in calls.items()
                    for pinned in (True, False)
                },
                seconds=3,
                fewest_rounds=5,
            )
            yield timings.compare(case, _ON_MPI, target)
            yield timings.compare(case, "Gloo", 1)
        yield timings.compare(case, _ENCRYPTED)
    for name in ("distopt", _ENCRYPTED):
        groups[name].close()
