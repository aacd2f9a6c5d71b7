"""The time to a fixed held-out loss, on 2 hosts with 1 rank each."""

import math
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from mpi4py import MPI
from sklearn.datasets import load_digits
from torch import Tensor, nn

import distopt.torch as dist
from benchmarks.measure import pin
from benchmarks.process_group import process_group
from benchmarks.rows import Row, format_seconds, link_speed
from benchmarks.suites._links import POWERSGD, ddp

HOSTS = (1, 1)
LINKS = (1e8, 1e9)
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_SEEDS = (0, 1, 2)
_EVERY = 10  # updates between two evaluations, and between DiLoCo's outer steps
_CONTEXT, _WIDTH = 32, 128
_PEERS = {"DDP": None, "DDP's fp16 hook": "fp16", "DDP's PowerSGD hook": "PowerSGD"}
_DILOCO = dist.DiLoCo(_EVERY, momentum=0.5)  # chosen with another seed
_METHODS: dict[str, dict[str, Any]] = {
    "int8": {"compression": dist.Compression.int8},
    "PowerSGD": {"compression": POWERSGD},
    "DiLoCo in int8": {"compression": dist.Compression.int8, "local_steps": _DILOCO},
}


class Task(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    inputs: Tensor
    targets: Tensor
    held_out: int  # the last so many rows
    batch: int  # of a rank
    lr: float
    loss: float  # to reach
    most_updates: int


class Run(NamedTuple):
    seconds: float  # infinite if it did not get there
    updates: int


class LanguageModel(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.head = nn.Embedding(256, _WIDTH), nn.Linear(_WIDTH, 256)
        self.places = nn.Parameter(torch.randn(_CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0.0, batch_first=True) for _ in "ab"
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.bytes(text) + self.places
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits


def _perceptron() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def _tasks() -> list[Task]:
    shuffler = torch.Generator().manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(images), generator=shuffler)
    images, labels = images[order].float() / 16, labels[order]
    words = " ".join(pydoc_data.topics.topics.values()).split()
    rows = torch.tensor(list(" ".join(words).encode())).unfold(0, _CONTEXT + 1, _CONTEXT)
    rows = rows[torch.randperm(len(rows), generator=shuffler)]
    return [
        Task("digits", _perceptron, images, labels, 360, 32, 1e-3, 0.15, 600),
        Task("text", LanguageModel, rows[:, :-1], rows[:, 1:], 128, 8, 2e-3, 2.2, 800),
    ]


def _loss(model: nn.Module, task: Task, rows: Tensor | slice) -> Tensor:
    logits, targets = model(task.inputs[rows]), task.targets[rows]
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _train(task: Task, contender: str, seed: int) -> Run:
    """All contenders get the same start, batches and optimizer. The clock stops to evaluate."""
    world, seconds, trained = MPI.COMM_WORLD, 0.0, len(task.inputs) - task.held_out
    torch.manual_seed(seed)
    model = plain = task.build()
    optimizer: Any = torch.optim.AdamW(model.parameters(), task.lr, fused=True)
    if contender in _PEERS:
        model = ddp(model, _PEERS[contender])
    else:
        dist.DistributedOptimizer(optimizer, model, **_METHODS[contender])
    pin(contender not in _PEERS)
    drawer = torch.Generator().manual_seed(seed * world.size + world.rank)
    for updates in range(_EVERY, task.most_updates + 1, _EVERY):
        batches = torch.randint(trained, (_EVERY, task.batch), generator=drawer)
        world.Barrier()
        start = time.perf_counter()
        for rows in batches:
            optimizer.zero_grad()
            _loss(model, task, rows).backward()
            optimizer.step()
        seconds += world.allreduce(time.perf_counter() - start, MPI.MAX)
        with torch.no_grad():
            loss = _loss(plain, task, slice(-task.held_out, None)).item()
        if world.allreduce(loss, MPI.MAX) <= task.loss:
            return Run(seconds, updates)
    return Run(math.inf, task.most_updates)


def _summary(runs: list[Run]) -> str:
    if missed := sum(math.isinf(each.seconds) for each in runs):
        return f"not reached with {missed} of {len(runs)} seeds"
    seconds, updates = (statistics.median(column) for column in zip(*runs, strict=True))
    return f"{format_seconds(seconds)}, {updates:g} updates"


def _compare(case: str, peer: str, ours: list[Run], theirs: list[Run], target: float | None) -> Row:
    """In the place of quartiles, the least and the greatest ratio of the seeds."""
    row = Row(case, peer, _summary(ours), _summary(theirs), target=target)
    if all(math.isfinite(each.seconds) for each in ours + theirs):
        ratios = [other.seconds / own.seconds for own, other in zip(ours, theirs, strict=True)]
        row.ratio, row.quartiles = statistics.median(ratios), (min(ratios), max(ratios))
    return row


def run() -> Iterator[Row]:
    dist.init()
    targets = (5, 1) if link_speed() == "100 Mbit/s" else (None, None)
    with process_group():
        for task in _tasks():
            runs: dict[str, list[Run]] = {name: [] for name in (*_PEERS, *_METHODS)}
            for seed in _SEEDS:
                for name, made in runs.items():
                    made.append(_train(task, name, seed))
            hook = min(list(_PEERS)[1:], key=lambda name: sum(each.seconds for each in runs[name]))
            for name in _METHODS:
                for peer, target in zip(("DDP", hook), targets, strict=True):
                    case = f"{link_speed()}, {task.name}, {name}"
                    yield _compare(case, peer, runs[name], runs[peer], target)
