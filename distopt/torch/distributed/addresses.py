"""Finds the addresses at which ranks on several hosts can reach each other."""

import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from ipaddress import IPv4Interface
from pathlib import Path

LOOPBACK = "127.0.0.1"

# From netdevice(7).
_GET_FLAGS, _GET_ADDRESS, _GET_NETMASK = 0x8913, 0x8915, 0x891B
_UP_AND_RUNNING = 0x41
_ROUTES = Path("/proc/net/route")


def own_interfaces(over_nccl: bool) -> list[str]:
    """As in `10.0.0.2/24`, with the default route's first. The backend's variable narrows them."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME" if over_nccl else "GLOO_SOCKET_IFNAME", "")
    rule = wanted if over_nccl or not wanted else f"={wanted}"
    names = [name for _, name in socket.if_nameindex() if is_allowed(name, rule)]
    routed = _default_routes()
    found = map(_interface_named, sorted(names, key=lambda name: name not in routed))
    return [str(interface) for interface in found if interface and not interface.is_loopback]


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


def _interface_named(name: str) -> IPv4Interface | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            flags, address, netmask = (
                fcntl.ioctl(probe, question, struct.pack("40s", os.fsencode(name)))
                for question in (_GET_FLAGS, _GET_ADDRESS, _GET_NETMASK)
            )
        except OSError:  # it has no IPv4 address
            return None
    if struct.unpack_from("H", flags, 16)[0] & _UP_AND_RUNNING != _UP_AND_RUNNING:
        return None
    return IPv4Interface((address[20:24], socket.inet_ntoa(netmask[20:24])))


def _default_routes() -> set[str]:
    try:
        rows = [line.split() for line in _ROUTES.read_text().splitlines()]
    except OSError:
        return set()
    return {row[0] for row in rows if row[1:2] == ["00000000"]}
