"""What the tests of the torch.distributed backend share."""

import contextlib

import torch
import torch.distributed as dist

import distopt.torch  # noqa: F401


@contextlib.contextmanager
def process_group():
    dist.init_process_group("distopt")
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def draw(size, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 8, (size, *shape), generator=generator).to(dtype)
