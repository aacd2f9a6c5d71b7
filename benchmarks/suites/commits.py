"""What commits and checkpoints cost the transformer's step."""

import dataclasses
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from mpi4py import MPI

import distopt.torch as dist
from benchmarks.measure import Timings, interleave
from benchmarks.rows import Row
from benchmarks.torch_models import Step, build, fused_adamw, plain_step

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "4294967296"}

_SAVES = 9
_STEPS_FOR_A_SAVE = 6  # by when it has been written


def _prepare(shard: bool = False) -> tuple[Any, Any, Step]:
    model, inputs = build("transformer")
    optimizer = dist.DistributedOptimizer(fused_adamw(model), model, shard=shard)
    step = plain_step(model, optimizer, inputs)
    step()
    return model, optimizer, step


def _memory() -> Row:
    model, optimizer, _ = _prepare()
    size = 3 * sum(param.nbytes for param in model.parameters())
    gc.collect()
    before = psutil.Process().memory_info().rss
    dist.elastic.run(lambda state: [state.commit() for _ in range(3)])(
        state := dist.elastic.TorchState(model, optimizer)
    )
    held = sum(array.nbytes for array in state._snapshot.arrays)
    grown = max(held, psutil.Process().memory_info().rss - before)
    figures = (f"{each / 2**20:.0f} MiB" for each in (grown, size))
    return Row("memory for commits", "one copy of the state", *figures, size / grown, target=0.98)


def _steps(shard: bool) -> list[Row]:
    model, optimizer, step = _prepare(shard)

    @dist.elastic.run
    def measure(state: Any) -> list[Row]:
        def committed() -> None:
            step()
            state.commit()

        timings = interleave({"distopt": committed, "no commit": step}, 30)
        case = f"a {'sharded ' * shard}step and a commit"
        return [timings.compare(case, "no commit", 0.95)]

    return measure(dist.elastic.TorchState(model, optimizer))


def _saves(folder: str) -> list[Row]:
    model, optimizer, step = _prepare()
    times: dict[str, list[float]] = {"blocked": [], "in all": [], "torch.save": []}

    def timed(action: Step) -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    def stretch(state: Any, interval: float) -> tuple[float, float]:
        """The seconds in `commit`, and in all."""
        state._saver._interval, in_commits, start = interval, 0.0, time.perf_counter()
        for _ in range(_STEPS_FOR_A_SAVE):
            step()
            MPI.COMM_WORLD.Barrier()
            in_commits += timed(state.commit)
            state._saver._interval = 1e9
        while state._saver.is_busy:
            time.sleep(0.001)
        return in_commits, time.perf_counter() - start

    def by_torch() -> None:
        if dist.rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], f"{folder}/state.pt")
        MPI.COMM_WORLD.Barrier()

    @dist.elastic.run
    def measure(state: Any) -> None:
        for _ in range(_SAVES):
            without, saving = stretch(state, 1e9), stretch(state, 0)
            for name, more, less in zip(times, saving, without, strict=False):
                times[name].append(more - less)
            times["torch.save"].append(timed(by_torch))

    measure(dist.elastic.TorchState(model, optimizer, checkpoint=folder))
    # A difference of two times is too noisy for a ratio of each round.
    medians = {name: [max(statistics.median(each), 1e-3)] * 2 for name, each in times.items()}
    cases = {
        "blocked": "a checkpoint blocks training",
        "in all": "the same, with its writer's work",
    }
    rows = [
        Timings(medians).compare(case, "torch.save", None, name) for name, case in cases.items()
    ]
    rows[0].target = 10
    return [dataclasses.replace(row, quartiles=None) for row in rows]


def run() -> Iterator[Row]:
    dist.init()
    yield _memory()
    yield from _steps(False) + _steps(True)
    with tempfile.TemporaryDirectory() as folder:
        yield from _saves(MPI.COMM_WORLD.bcast(folder))
        MPI.COMM_WORLD.Barrier()
