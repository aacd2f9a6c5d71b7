"""Makes the workers of `torch.multiprocessing.spawn` a job, of which torch tells them nothing."""

import functools
import inspect
import secrets
import sys
from collections.abc import Callable
from typing import Any

import wrapt

from distopt.base.errors import DistoptError
from distopt.world import launcher, lifecycle
from distopt.world.store import Store


def watch_for_spawn() -> None:
    wrapt.register_post_import_hook(_wrap_start, "torch.multiprocessing.spawn")


def _wrap_start(module: Any) -> None:
    original = module.start_processes

    @functools.wraps(original)
    def start_processes(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        address = f"ipc://@distopt-{secrets.token_hex(12)}"
        job = call.arguments.get("nprocs", 1), address, secrets.token_bytes(32)
        call.arguments["fn"] = functools.partial(_run_worker, *job, call.arguments["fn"])
        return original(*call.args, **call.kwargs)

    for namespace in (module, sys.modules["torch.multiprocessing"]):
        vars(namespace)["start_processes"] = start_processes


def _run_worker(
    size: int, address: str, secret: bytes, function: Callable[..., Any], rank: int, *args: Any
) -> None:
    def open_store() -> Store:
        from distopt.world.stores.joining import open_rendezvous

        return open_rendezvous(address, rank, size, secret)

    if lifecycle.is_worker():  # of a rank, whose job it cannot join
        function(rank, *args)
        return
    if lifecycle.is_initialized() and lifecycle.current_place().size < size:
        raise DistoptError(
            "init() was called at the top of the script, which each worker of "
            "torch.multiprocessing.spawn runs alone. Call it in the function that you spawn."
        )
    own = launcher.Launcher(launcher.SPAWN, size, "", rank, speaks_mpi=False, open_store=open_store)
    with lifecycle.as_rank_of(own):
        function(rank, *args)
