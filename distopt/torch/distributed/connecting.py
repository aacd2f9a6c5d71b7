"""Makes a group's `Link`: finds addresses, opens a store, and starts NCCL or Gloo."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distopt.base.log import logger
from distopt.torch.distributed import gpus, host
from distopt.torch.distributed.link import _BUCKET_BYTES, Alone, Link
from distopt.world import addresses
from distopt.world.group import Group
from distopt.world.lifecycle import current_place, is_initialized, launched_size

# distopt's own deadlines apply to transfers. In milliseconds, this one still fits an int.
_NO_DEADLINE = timedelta(days=20)
# All ranks are there by then, so only a wrong address or a firewall takes so long.
_TIME_TO_CONNECT = timedelta(minutes=5)
# While a rank's link is open, torch's NCCL monitor polls the store every second, and prints a stack
# trace each time that it is gone. Rank 0 may close first, so it serves these until it exits.
_nccl_stores: list[Any] = []


def connect(group: Group, device: torch.device) -> Link | None:
    """All ranks call this. Where the backend cannot run, all get None, after one warning."""
    place, over_nccl = group.place, device.type == "cuda"
    if place.size == 1 and group.settings.transport != "torch":
        return Alone(device)
    is_built = dist.is_available() and (
        dist.is_nccl_available() if over_nccl else dist.is_gloo_available()
    )
    own = {
        "is_built": is_built,
        "gpu": gpus.identity(device) if over_nccl else None,
        "host_number": place.host,
        "threshold": group.settings.fusion_threshold,
    }
    by_rank = host.allgather_object(group, own)
    column = {key: [each[key] for each in by_rank] for key in own}
    if obstacle := find_obstacle(column["is_built"], column["gpu"]):
        if place.rank == 0:
            logger.warning("tensors travel through the host, which is slower, since %s", obstacle)
        return None

    hosts: list[list[int]] = [[] for _ in set(column["host_number"])]
    for rank, number in enumerate(column["host_number"]):
        hosts[number].append(rank)
    reached_at = _addresses_of(group, over_nccl)
    try:
        store = _open_store(group, reached_at[0])
        backend = _nccl(group, store) if over_nccl else _gloo(group, store, reached_at[place.rank])
    except (OSError, dist.DistError) as error:
        raise RuntimeError(
            f"it could not connect by way of rank 0 at {reached_at[0]} ({error}). Name a network "
            f"interface that joins all hosts in {'NCCL' if over_nccl else 'GLOO'}_SOCKET_IFNAME"
        ) from error
    if over_nccl and place.rank == 0:
        _nccl_stores.append(store)
    logger.debug("rank %d is connected by %s on %s.", place.rank, backend.name(), device)
    threshold = column["threshold"][0]  # buckets must be alike, even if the ranks' settings are not
    return Link(backend, store, device, _BUCKET_BYTES if threshold is None else threshold, hosts)


def find_obstacle(is_built: Sequence[bool], gpu_of: Sequence[str | None]) -> str | None:
    if not all(is_built):
        backend = "NCCL" if gpu_of[0] else "Gloo"
        return f"the PyTorch of rank {is_built.index(False)} was built without {backend}."
    first_on: dict[str, int] = {}
    for rank, gpu in enumerate(gpu_of):
        if gpu and first_on.setdefault(gpu, rank) != rank:
            return (
                f"ranks {first_on[gpu]} and {rank} share a GPU, which NCCL refuses. Start one rank "
                "for each GPU, and call torch.cuda.set_device(local_rank()) before you use it."
            )
    return None


def shared_store(group: Group) -> Any:
    """All ranks call this. Rank 0 serves it for as long as it holds on to it."""
    if group.place.size == 1:
        return dist.HashStore()  # type: ignore[attr-defined]
    store = _open_store(group, _addresses_of(group, over_nccl=False)[0])
    store.set_timeout(dist.default_pg_timeout)
    host.allgather_object(group, None)  # or rank 0 may be done with it before all have connected
    return store


def _addresses_of(group: Group, over_nccl: bool) -> list[str]:
    if not group.spans_hosts:
        return [addresses.LOOPBACK] * group.place.size
    own = addresses.own_interfaces(over_nccl), socket.gethostname(), group.place.host
    interfaces, names, numbers = zip(*host.allgather_object(group, own), strict=True)
    return addresses.choose(interfaces, names, len(set(numbers)))


def _open_store(group: Group, address: str) -> Any:
    """Where the backend's ranks leave their addresses for each other. Rank 0 serves it."""
    port, descriptor = 0, None
    if is_server := group.place.rank == 0:
        # Left to itself, the store would listen on every interface.
        family, *_, endpoint = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(endpoint, family=family, backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(  # type: ignore[attr-defined]
        address,
        host.allgather_object(group, port)[0],
        is_master=is_server,
        timeout=_elastic_deadline(group) or _TIME_TO_CONNECT,
        wait_for_workers=False,
        master_listen_fd=descriptor,
        use_libuv=False,  # which, in older versions of torch, cannot take a socket
    )


def _elastic_deadline(group: Group) -> timedelta | None:
    """Nothing else ends a wait of Gloo's for a rank that is cut off."""
    settings = group.settings
    return timedelta(seconds=2 * settings.drop_seconds) if settings.is_elastic else None


def _gloo(group: Group, store: Any, address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout, options._threads = _elastic_deadline(group) or _NO_DEADLINE, 1
    return gloo(store, group.place.rank, group.place.size, options)


def _nccl(group: Group, store: Any) -> Any:
    if _is_whole_job_on_one_host():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = _NO_DEADLINE
    return nccl(store, group.place.rank, group.place.size, options)


def _is_whole_job_on_one_host() -> bool:
    """NCCL reads its variables once, for all of a process's communicators, the script's too."""
    is_only_user = is_initialized() and not dist.is_initialized()
    return is_only_user and current_place().local_size == launched_size()
