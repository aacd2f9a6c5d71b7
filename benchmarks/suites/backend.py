"""Unchanged DDP and FSDP2 on 2 ranks, with the backend "distopt" in place of Gloo."""

from collections.abc import Iterator
from typing import Any

import torch.distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row

# As in training.py.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_DDP_TARGETS = {"wide": 1.3, "deep": 1.0, "transformer": 1.0}
_SECONDS = 12


def _ddp(name: str, group: Any) -> models.Step:
    model, inputs = models.build(name)
    return models.unwrapped_step(DistributedDataParallel(model, process_group=group), inputs)


def _fsdp(name: str, group: Any) -> models.Step:
    model, inputs = models.build(name)
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.children(), model):
        if list(module.parameters()):
            fully_shard(module, mesh=mesh)
    return models.unwrapped_step(model, inputs)


def run() -> Iterator[Row]:
    dist.init()
    cases = [("DDP", _ddp, name, target) for name, target in _DDP_TARGETS.items()]
    cases += [("FSDP2", _fsdp, name, 1.3) for name in ("wide", "transformer")]
    with process_group():
        own = torch.distributed.new_group(backend="distopt")
        for wrapper, make_step, name, target in cases:
            on_gloo = make_step(name, torch.distributed.group.WORLD)
            peers = {f"Gloo: {pinned}": Contender(on_gloo, pinned) for pinned in (True, False)}
            timings = interleave({"distopt": make_step(name, own), **peers}, _SECONDS)
            yield timings.compare(f"{wrapper}, {name}", "Gloo", target)
