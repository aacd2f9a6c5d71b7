"""`init_process_group` and `new_group`: which ranks of distopt's job a process group is."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from _distopt_torch import NAME
from distopt.base.errors import DistoptError
from distopt.torch import startup
from distopt.torch.backend.process_group import ProcessGroup
from distopt.torch.distributed.connecting import shared_store
from distopt.world import lifecycle
from distopt.world.launcher import Launcher, assign, find_launcher
from distopt.world.process_sets import global_process_set
from distopt.world.stores.torch_store import TorchStore
from distopt.world.subgroups import Subgroups, subgroups_of


def init(plain: Callable[..., None], **given: Any) -> None:
    """Unless the script says where its ranks meet, they find each other as in `distopt.init()`."""
    if given["backend"].lower() != NAME:
        raise ValueError(
            f"The backend {given['backend']!r:.80} is not offered. Pass {NAME!r} alone: it carries "
            "CPU tensors itself, and CUDA tensors by NCCL."
        )
    if given.get("timeout"):
        os.environ.setdefault("DISTOPT_TIMEOUT_SECONDS", str(given["timeout"].total_seconds()))
    rank, size = given.get("rank", -1), given.get("world_size", -1)
    names_a_place = (
        given.get("store") is not None
        or given.get("init_method") not in (None, "env://")
        or (rank != -1 and "MASTER_ADDR" in os.environ)
    )
    if not names_a_place and not dist.is_initialized():
        startup.init()
        place = lifecycle.current_place()
        _check_place(place.rank if rank == -1 else rank, place.size if size == -1 else size)
        store = shared_store(lifecycle.current_world())  # for groups with another backend
        given |= {"init_method": None, "store": store, "rank": place.rank, "world_size": place.size}
    plain(**given)


def create(description: Any) -> ProcessGroup:
    """Only the group's own ranks call this."""
    rank, size = description.group_rank, description.group_size
    ranks = tuple(description.global_ranks_in_group or range(size))
    job_size = dist.get_world_size() if dist.is_initialized() else size
    is_everyone = ranks == tuple(range(job_size))
    if is_everyone:
        _join(description.store, rank, size)
    subgroups = subgroups_of(lifecycle.current_world()) if lifecycle.is_initialized() else None
    if subgroups is None:
        raise DistoptError(
            f"The first group with the backend {NAME!r} must have all ranks. Before this one, call "
            f"new_group(backend={NAME!r}) on every rank."
        )
    members = global_process_set if is_everyone else subgroups.with_ranks(ranks)
    name = f"torch.distributed group {description.group_id}"
    # After destroy_process_group(), torch gives the names anew, and a message may be left over.
    subgroups.uses[ranks, name] += 1
    name += f" (made {times} times)" if (times := subgroups.uses[ranks, name]) > 1 else ""
    return ProcessGroup(description.store, members, ranks, subgroups, name)


def _join(store: Any, rank: int, size: int) -> None:
    found = find_launcher()
    if not lifecycle.is_initialized() and (not found or (found.rank, found.size) != (rank, size)):
        meet = functools.partial(TorchStore, store, rank, size)
        assign(Launcher("torch.distributed", size, "", rank, speaks_mpi=False, open_store=meet))
    startup.init()
    _check_place(rank, size)
    if subgroups_of(world := lifecycle.current_world()) is None:
        world.backends.append(Subgroups(world))


def _check_place(rank: int, size: int) -> None:
    if lifecycle.seat():
        raise DistoptError(
            "The ranks of an elastic job change, but those of a process group cannot. Use "
            "DistributedOptimizer and distopt's own collectives, or start a job of a fixed size."
        )
    place = lifecycle.current_place()
    if (rank, size) != (place.rank, place.size):
        raise DistoptError(
            f"torch.distributed was told that this is rank {rank} of {size}, but it is rank "
            f"{place.rank} of {place.size} in distopt's job. Leave out rank and world_size."
        )
