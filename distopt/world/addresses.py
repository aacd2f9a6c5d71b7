"""Finds the addresses at which ranks on several hosts can reach each other."""

import os
import socket
from collections.abc import Sequence
from ipaddress import IPv4Interface
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"

_ROUTES = Path("/proc/net/route")


def own_interfaces(over_nccl: bool) -> list[str]:
    """As in `10.0.0.2/24`, with the default route's first. The backend's variable narrows them."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME" if over_nccl else "GLOO_SOCKET_IFNAME", "")
    rule = wanted if over_nccl or not wanted else f"={wanted}"
    routed, states = _default_routes(), psutil.net_if_stats()
    found = {}
    for name, own in psutil.net_if_addrs().items():
        first = next((each for each in own if each.family is socket.AF_INET), None)
        if first and name in states and states[name].isup and is_allowed(name, rule):
            found[name] = IPv4Interface(f"{first.address}/{first.netmask}")
    names = sorted(found, key=lambda name: name not in routed)
    return [str(found[name]) for name in names if not found[name].is_loopback]


def unmatched_choice() -> str:
    """An error for a job between hosts, if the user's choice leaves this host no interface."""
    wanted, states = os.environ.get("GLOO_SOCKET_IFNAME"), psutil.net_if_stats()
    is_up = [name for name, state in states.items() if state.isup]
    if not wanted or set(wanted.split(",")) & set(is_up):
        return ""
    return (
        f"--network-interfaces, or GLOO_SOCKET_IFNAME, is {wanted!r:.200}, but the interfaces that "
        f"are up on {socket.gethostname()} are {is_up!s:.200}. Name one of those."
    )


def is_allowed(name: str, rule: str) -> bool:
    """NCCL's notation: prefixes with commas between, after `^` to exclude and `=` to be exact."""
    if not rule:
        return True
    listed = rule.removeprefix("^")
    entries = tuple(listed.removeprefix("=").split(","))
    is_listed = name in entries if listed.startswith("=") else name.startswith(entries)
    return is_listed != rule.startswith("^")


def choose(interfaces: Sequence[Sequence[str]], host_names: Sequence[str], hosts: int) -> list[str]:
    """Each rank's address: in a network that all are on, or else its first, or else its name."""
    by_rank = [
        {each.network: str(each.ip) for each in map(IPv4Interface, own)} for own in interfaces
    ]
    for network in by_rank[0]:
        if all(network in own for own in by_rank):
            addresses = [own[network] for own in by_rank]
            # A bridge for containers has the same address on every host, and leads nowhere.
            if len(set(addresses)) >= hosts:
                return addresses
    return [next(iter(own.values()), name) for own, name in zip(by_rank, host_names, strict=True)]


def _default_routes() -> set[str]:
    """psutil does not know routes."""
    try:
        rows = [line.split() for line in _ROUTES.read_text().splitlines()]
    except OSError:
        return set()
    return {row[0] for row in rows if row[1:2] == ["00000000"]}
