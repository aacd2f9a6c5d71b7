"""The models that the PyTorch suites train, and the peers' training steps."""

from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.measure import Contender

Step = Callable[[], None]
MODELS = ("wide", "deep", "transformer")
KNOWN_MODELS = ("GPT-2", "ResNet-18")
# So slow that no contender's values drift into ranges where arithmetic takes longer.
LEARNING_RATE = 1e-7

# DDP gets the fastest of these, pinned to a core or not.
DDP_SETTINGS: tuple[dict[str, Any], ...] = (
    {"gradient_as_bucket_view": True},
    {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": 1024},
)


def build(name: str) -> tuple[nn.Module, Tensor]:
    """A model, and this rank's batch."""
    torch.manual_seed(0)
    if name in KNOWN_MODELS:
        from benchmarks import known_models  # the GPU suites do without transformers

        model = known_models.MODELS[name]()
        torch.manual_seed(MPI.COMM_WORLD.rank)
        return model, model.batch()
    if name == "wide":
        layers = [m for _ in range(4) for m in (nn.Linear(2048, 2048), nn.ReLU())]
    elif name == "deep":
        layers = [m for _ in range(100) for m in (nn.Linear(64, 64), nn.LayerNorm(64))]
    else:
        layers = [nn.TransformerEncoderLayer(512, 8, 2048, 0.0, batch_first=True) for _ in range(4)]
    torch.manual_seed(MPI.COMM_WORLD.rank)
    shape = {"wide": (16, 2048), "deep": (16, 64), "transformer": (2, 64, 512)}[name]
    return nn.Sequential(*layers), torch.randn(shape)


def loss_of(model: nn.Module, inputs: Tensor) -> Tensor:
    output: Tensor = model(inputs)
    return nn.functional.mse_loss(output, inputs) if output.ndim else output


def fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        loss_of(model, inputs).backward()
        optimizer.step()

    return step


def unwrapped_step(model: nn.Module, inputs: Tensor) -> Step:
    return plain_step(model, fused_adamw(model), inputs)


def gradients_only(model: nn.Module, inputs: Tensor) -> Step:
    params = list(model.parameters())

    def step() -> None:
        for param in params:
            param.grad = None
        loss_of(model, inputs).backward()

    return step


def ddp_variants(
    peer: str, name: str, make_step: Callable[[nn.Module, Tensor], Step]
) -> dict[str, Contender]:
    variants = {}
    for number, settings in enumerate(DDP_SETTINGS):
        model, inputs = build(name)
        step = make_step(DistributedDataParallel(model, **settings), inputs)
        for pinned in (True, False):
            variants[f"{peer}: {number}, {pinned}"] = Contender(step, pinned)
    return variants
