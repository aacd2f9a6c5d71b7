"""Finds the store that a launcher's ranks meet in, and connects them."""

import contextlib
import dataclasses
import functools
import os
import re
import zlib
from typing import Any

from distopt.base.errors import DistoptError
from distopt.world import deadlines
from distopt.world.launcher import OWN, RAY_TRAIN, SRUN, Launcher, is_on_one_host, torch_group
from distopt.world.membership import MOST_RANKS
from distopt.world.settings import Settings
from distopt.world.store import Store
from distopt.world.stores.agent_store import AgentStore
from distopt.world.stores.rendezvous import Client, Server
from distopt.world.stores.torch_store import TorchStore
from distopt.world.zeromq import mesh
from distopt.world.zeromq.peers import Peers

# No launcher may be there to end the ranks when one fails to start.
LONGEST_START_SECONDS = 1800.0
_SLURM_PORTS = range(20000, 30000)  # below those that Linux hands out by itself
_LOOPBACK = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::1": "::1"}


def join(launcher: Launcher, settings: Settings) -> Peers:
    rank, size = launcher.rank, launcher.size
    if rank is None or size is None or not rank < size <= MOST_RANKS:
        raise DistoptError(
            f"This process was started by {launcher.name}, but its place in the job is not known "
            f"(rank {rank} of {size}). {launcher.remedy}"
        )
    timeout = settings.timeout_seconds or LONGEST_START_SECONDS
    limited = dataclasses.replace(settings, timeout_seconds=timeout)
    with contextlib.closing(_open_store(launcher, rank, size, settings)) as store:
        own, hosts = mesh.connect(
            functools.partial(_allgather, store, rank, limited), rank, settings
        )
    return Peers(own, hosts, rank, list(range(size)))


def open_rendezvous(address: str, rank: int, size: int, secret: bytes) -> Store:
    return Client(address, rank, size, secret) if rank else Server(address, size, secret)


def _allgather(store: Store, rank: int, settings: Settings, own: Any) -> list[Any]:
    store.offer(own)
    return deadlines.wait_for_init(lambda: store.collect(0.1), rank, settings, lambda: store.advice)


def _open_store(launcher: Launcher, rank: int, size: int, settings: Settings) -> Store:
    if launcher.open_store:
        return launcher.open_store()
    if launcher.name == OWN:
        return AgentStore()
    if (group := torch_group()) and (group.rank, group.size) == (rank, size):
        return TorchStore.of_group(rank, size)
    if launcher.name == RAY_TRAIN:
        from distopt.world.stores.ray_store import RayStore

        return RayStore.of_ray_train(rank, size)
    host, port = _master_of(launcher)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return TorchStore.of_agent(host, port, rank, size)
    # Two jobs that have the same port by chance must not mix.
    job = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")]
    job = job if launcher.name in (SRUN, "torchrun") else []
    address = _address(host, port, rank)
    return open_rendezvous(address, rank, size, settings.secret + repr(job).encode())


def _master_of(launcher: Launcher) -> tuple[str, int]:
    host, port = (os.environ.get(name, "").strip() for name in ("MASTER_ADDR", "MASTER_PORT"))
    if launcher.name == SRUN:
        step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
        host = host or first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
        port = port or str(_SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)])
    if not re.fullmatch(r"\[?[\w.:%-]{1,253}\]?", host, re.ASCII):
        raise DistoptError(
            f"This process is one of {launcher.size}, but MASTER_ADDR is {host!r:.80}. Set it to "
            "the name or the address of the host of rank 0."
        )
    if not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise DistoptError(
            f"This process is one of {launcher.size}, but MASTER_PORT is {port!r:.80}. Set it to "
            "a port that is free on the host of rank 0, such as 29500."
        )
    return host.strip("[]"), int(port)


def first_node(node_list: str) -> str:
    """Of a list as Slurm writes it, such as `gpu[01-04,07],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def _address(host: str, port: int, rank: int) -> str:
    host = "localhost" if is_on_one_host() else host
    # Rank 0 cannot tell by which of its addresses the others know its name.
    host = _LOOPBACK.get(host, host if rank else "*")
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
