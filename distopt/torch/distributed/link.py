"""One Gloo or NCCL communicator, of which torch's own table of process groups knows nothing."""

import contextlib
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt.base.log import logger
from distopt.torch.distributed import gpus, host
from distopt.torch.memory import bytes_of
from distopt.world import addresses
from distopt.world.group import Group
from distopt.world.lifecycle import current_place, is_initialized, launched_size

_BUCKET_BYTES = 25 << 20
# distopt's own deadlines apply to transfers. In milliseconds, this one still fits an int.
_NO_DEADLINE = timedelta(days=20)
# All ranks are there by then, so only a wrong address or a firewall takes so long.
_TIME_TO_CONNECT = timedelta(minutes=5)
# While a rank's link is open, torch's NCCL monitor polls the store every second, and prints a stack
# trace each time that it is gone. Rank 0 may close first, so it serves these until it exits.
_nccl_stores: list[Any] = []


class Link:
    """The operations take contiguous tensors on `device`, and all ranks call them in one order.

    On the CPU they return when done. On a GPU they return at once, and the current stream waits.
    """

    def __init__(
        self,
        backend: Any,
        store: Any,
        device: torch.device,
        bucket_bytes: int,
        hosts: list[list[int]],
    ) -> None:
        self.device = device
        self.hosts = hosts  # the ranks of each, in order
        self.bucket_bytes = bucket_bytes
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self._backend = backend
        self._store = store

    def sum(self, tensor: Tensor) -> None:
        self._backend.allreduce([tensor]).wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._backend.broadcast(bytes_of(tensor), root).wait()

    def allgather(self, whole: Tensor, own: Tensor) -> None:
        self._backend._allgather_base(bytes_of(whole), bytes_of(own)).wait()

    def alltoall(
        self, received: Tensor, sent: Tensor, from_each: Sequence[int], to_each: Sequence[int]
    ) -> None:
        """The counts are in elements."""
        sizes = [[count * sent.itemsize for count in counts] for counts in (from_each, to_each)]
        options = dist.AllToAllOptions()
        self._backend.alltoall_base(bytes_of(received), bytes_of(sent), *sizes, options).wait()

    def abort(self) -> None:
        """Ends NCCL's kernels, from any thread. Their tensors are then worthless."""
        if self.device.type == "cuda" and self.size > 1:
            with contextlib.suppress(AttributeError):  # it has just been closed
                self._backend.abort()

    def close(self) -> None:
        # Before torch 2.7, only NCCL has it, under the second name.
        for name in ("shutdown", "_shutdown"):
            if hasattr(self._backend, name):
                getattr(self._backend, name)()
                break
        del self._backend, self._store


class _Alone(Link):
    """Spares one rank NCCL's time to start, its memory and its sockets."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.rank, self.size, self.hosts = device, 0, 1, [[0]]
        self.bucket_bytes = 0  # so no tensor is copied into one

    def sum(self, tensor: Tensor) -> None:
        pass

    def broadcast(self, tensor: Tensor, root: int) -> None:
        pass

    def allgather(self, whole: Tensor, own: Tensor) -> None:
        bytes_of(whole).copy_(bytes_of(own))

    def alltoall(
        self, received: Tensor, sent: Tensor, from_each: Sequence[int], to_each: Sequence[int]
    ) -> None:
        self.allgather(received, sent)

    def close(self) -> None:
        pass


def connect(group: Group, device: torch.device) -> Link | None:
    """All ranks call this. Where the backend cannot run, all get None, after one warning."""
    place, over_nccl = group.place, device.type == "cuda"
    if place.size == 1 and group.settings.transport != "torch":
        return _Alone(device)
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
