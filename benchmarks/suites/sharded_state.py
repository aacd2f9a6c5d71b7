"""Optimizer state on the fullest rank, with shard=True."""

from collections.abc import Iterator

import torch
from mpi4py import MPI

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.rows import Row

RANKS = 4


def _state_mebibytes(name: str, shard: bool) -> float:
    model, inputs = models.build(name)
    optimizer = dist.DistributedOptimizer(models.fused_adamw(model), shard=shard)
    models.plain_step(model, optimizer, inputs)()
    values = [value for state in optimizer.state.values() for value in state.values()]
    own = sum(value.untyped_storage().nbytes() for value in values if torch.is_tensor(value))
    return max(dist.allgather_object(own)) / 2**20


def run() -> Iterator[Row]:
    for size in (2, 4):
        dist.init(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // size))
        for name in models.MODELS:
            part, share = _state_mebibytes(name, True), _state_mebibytes(name, False) / size
            figures = (f"{part:.2f} MiB", f"{share:.2f} MiB")
            yield Row(f"{name}, {size} ranks", f"1/{size}", *figures, share / part, target=1 / 1.05)
        dist.shutdown()
