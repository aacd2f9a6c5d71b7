"""A PyTorch step with a lossy method, on 2 hosts with 1 rank each."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row, link_speed, seconds_on_link
from benchmarks.suites._links import (
    POWERSGD,
    balanced_batch,
    bytes_of,
    ddp_variants,
    stack,
    wrapped,
)
from hosts.namespaces import bytes_sent

HOSTS = (1, 1)
LINKS = (1e8, 1e9)
# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_WIDTH, _ROWS, _SECONDS, _ROUNDS, _EVERY = 512, 16, 6, 5, 50


def _sent_by(step: models.Step, calls: int = 3) -> float:
    before = bytes_sent()
    dist.barrier()
    for _ in range(calls):
        step()
    dist.barrier()
    return float(bytes_sent() - before) / calls


def _compressed() -> Iterator[Row]:
    build, inputs = functools.partial(stack, 4, _WIDTH), torch.randn(_ROWS, _WIDTH)
    ours = {
        "int8": wrapped(build(), inputs, compression=dist.Compression.int8),
        "PowerSGD": wrapped(build(), inputs, compression=POWERSGD),
    }
    contenders = {
        **{name: Contender(step) for name, step in ours.items()},
        "no exchange": Contender(models.unwrapped_step(build(), inputs)),
        **ddp_variants("DDP", build, inputs),
        **ddp_variants("DDP's PowerSGD hook", build, inputs, "PowerSGD"),
    }
    timings = interleave(contenders, _SECONDS, _ROUNDS)
    sent = {name: _sent_by(step) for name, step in ours.items()}
    for name, peer, target in (("int8", "DDP", 3), ("PowerSGD", "DDP's PowerSGD hook", 1.3)):
        limit = timings.add_limit("no exchange", seconds_on_link(sent[name]))
        yield timings.compare(f"{link_speed()}, {name}, {limit}", peer, target, ours=name)
    exact = _sent_by(wrapped(build(), inputs))
    sizes = (f"{each / 1e6:.2f} MB" for each in (sent["int8"], exact))
    case = f"{link_speed()}, int8, bytes"
    yield Row(case, "no compression", *sizes, exact / sent["int8"], None, 1 / 0.27)


def _in_rounds(step: models.Step) -> models.Step:
    def run() -> None:
        for _ in range(_EVERY):
            step()

    return run


def _local() -> Iterator[Row]:
    """A step computes for a tenth of the time that its gradients would need on this link."""
    build = functools.partial(stack, 4, _WIDTH // 2)
    inputs = balanced_batch(build(), _WIDTH // 2, seconds_on_link(bytes_of(build())) / 10)
    whole = {"local_steps": dist.DiLoCo(_EVERY)}
    methods: dict[str, dict[str, Any]] = {
        "DiLoCo": whole,
        "DiLoCo in int8": {**whole, "compression": dist.Compression.int8},
        "streaming DiLoCo": {"local_steps": dist.DiLoCo(_EVERY, fragments=4, delay=5)},
    }
    steps = {name: wrapped(build(), inputs, **settings) for name, settings in methods.items()}
    steps["no exchange"] = models.unwrapped_step(build(), inputs)
    rounds = {name: _in_rounds(step) for name, step in steps.items()}
    timings = interleave(rounds, _SECONDS, _ROUNDS)
    for name in methods:
        limit = timings.add_limit("no exchange", seconds_on_link(_sent_by(rounds[name], 1)))
        case = f"{link_speed()}, {name}, {_EVERY} steps, {limit}"
        yield timings.compare(case, "no exchange", 0.9, ours=name)


def run() -> Iterator[Row]:
    dist.init()
    with process_group():
        yield from _compressed()
    if link_speed() == "100 Mbit/s":
        yield from _local()
