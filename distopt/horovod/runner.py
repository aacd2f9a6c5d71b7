"""`horovod.run`, over `distopt.launch`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from distopt.base.checks import check_integer
from distopt.base.not_offered import NotOfferedError
from distopt.cli import hosts as host_lists
from distopt.launching import environments
from distopt.launching.functions import launch_on
from distopt.world.elastic.bounds import Bounds
from distopt.world.membership import MOST_RANKS

__all__ = ["run"]

_WITHOUT_EFFECT = {"use_gloo", "verbose", "disable_cache"}


def run(
    func: Callable[..., Any],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    *,
    np: int | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    network_interface: str | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    host_discovery_script: str | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    **others: Any,
) -> list[Any]:
    """Each rank's result of `func(*args, **kwargs)`. The ranks always run without MPI."""
    for name in (name for name, value in others.items() if value and name not in _WITHOUT_EFFECT):
        raise NotOfferedError(f"horovod.run has no {name} here. Leave it out, or use distoptrun.")
    size = check_integer("num_proc", num_proc if np is None else np, 1, MOST_RANKS)
    ranks_on = host_lists.place(hosts, hostfile, size) or {"localhost": size}
    least, most, elastic = min_num_proc or min_np, max_num_proc or max_np, None
    if least or most or host_discovery_script:
        bounds = Bounds.checked(size, least, most, None, reset_limit)
        where = hosts, hostfile, host_discovery_script, slots
        elastic = bounds, host_lists.pool_of(bounds, *where, cooldown_range)
    port = None if ssh_port is None else check_integer("ssh_port", ssh_port, 1, 65535)
    ssh = host_lists.ssh_words(port, host_lists.key_file(ssh_identity_file))
    interfaces = network_interface.split(",") if network_interface else network_interfaces
    variables = environments.for_network(list(interfaces or ()))
    return launch_on(ranks_on, func, args, kwargs, variables, ssh, start_timeout or 0, elastic)
