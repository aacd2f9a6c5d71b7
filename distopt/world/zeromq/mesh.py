"""Decides where a rank listens and whom it admits, and opens its socket."""

import hashlib
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import zmq
from zmq.backend.cython import _zmq
from zmq.utils import z85

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.world import addresses, segment
from distopt.world.settings import Settings

# A connection that announces a longer message is closed.
LARGEST_MESSAGE_BYTES = 64 << 20
_PROTOCOL = 1
_LINGER_MILLISECONDS = 10  # the core has waited already
_BACKLOG = 4096

Options = list[tuple[int, bytes]]


def connect(
    allgather: Callable[[Any], list[Any]], rank: int, settings: Settings
) -> tuple[_core.Mesh, list[str]]:
    """All ranks call this. Also returns what tells their hosts apart."""

    own = {
        "distopt": _PROTOCOL,
        "DISTOPT_ENCRYPT": settings.encrypts,
        "host": _identify_host(),
        "name": socket.gethostname(),
        "interfaces": addresses.own_interfaces(over_nccl=False),
        "problem": addresses.unmatched_choice(),
        "salt": "" if rank else secrets.token_hex(32),
    }
    by_rank = allgather(own)
    for name in ("distopt", "DISTOPT_ENCRYPT"):
        _require_alike([each[name] for each in by_rank], name)
    hosts, names, interfaces, salts = (
        [each[key] for each in by_rank] for key in ("host", "name", "interfaces", "salt")
    )
    address = f"ipc://@distopt-{secrets.token_hex(12)}"
    if len(set(hosts)) > 1:
        if problem := max(each["problem"] for each in by_rank):
            raise DistoptError(problem)
        address = _endpoint(addresses.choose(interfaces, names, len(set(hosts)))[rank])

    # PLAIN shows its password on the wire, so that is this job's alone and hides the user's secret.
    key = hmac.digest(settings.secret, salts[0].encode(), "sha256")
    listening, connecting, credential = (_curve if settings.encrypts else _plain)(key)
    listening += _socket_options(is_ipv6="[" in address)
    mesh = _core.Mesh(_zmq.__file__, rank, len(by_rank), address, listening, connecting, credential)
    listeners, proofs = zip(
        *allgather([mesh.address, hashlib.sha256(key).hexdigest()]), strict=True
    )
    _require_alike(proofs, "DISTOPT_SECRET")
    mesh.meet(list(listeners))
    return mesh, hosts


def curve_keys(secret: bytes) -> tuple[bytes, bytes]:
    """Public and private. Neither is ever sent, and a client must know both to be answered."""

    private: bytes = z85.encode(hmac.digest(secret, b"curve", "sha256"))
    return zmq.curve_public(private), private


def _require_alike(values: Sequence[object], what: str) -> None:
    if others := [rank for rank, value in enumerate(values) if value != values[0]]:
        raise DistoptError(
            f"Rank {others[0]} has another {what} than rank 0. Give all ranks the same."
        )


def _identify_host() -> str:
    """Containers on one machine are one host only if they share their network and /dev/shm."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    memory = os.stat(segment.DIRECTORY).st_dev if os.path.exists(segment.DIRECTORY) else 0
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino} {memory}"


def _endpoint(host: str) -> str:
    try:
        family, *_, (ip, *_) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise DistoptError(
            f"This host has no IPv4 address, and its name {host!r} leads nowhere ({error}). Name "
            "an interface that joins the hosts in GLOO_SOCKET_IFNAME."
        ) from error
    return f"tcp://[{ip}]:*" if family == socket.AF_INET6 else f"tcp://{ip}:*"


def _socket_options(is_ipv6: bool) -> Options:

    numbers = {
        zmq.IPV6: is_ipv6,
        zmq.BACKLOG: _BACKLOG,
        zmq.LINGER: _LINGER_MILLISECONDS,
        zmq.ROUTER_MANDATORY: 1,
        zmq.SNDHWM: 0,  # the transport bounds what is under way
        zmq.RECONNECT_IVL: -1,  # messages may have been lost in between
    }
    limit = zmq.MAXMSGSIZE, struct.pack("q", LARGEST_MESSAGE_BYTES)
    return [limit, *((option, _number(value)) for option, value in numbers.items())]


def _plain(key: bytes) -> tuple[Options, Options, bytes]:

    client = [(zmq.PLAIN_USERNAME, b"distopt"), (zmq.PLAIN_PASSWORD, key)]
    return [(zmq.PLAIN_SERVER, _number(1))], [*client, _patience()], key


def _curve(key: bytes) -> tuple[Options, Options, bytes]:

    public, private = (z85.decode(each) for each in curve_keys(key))
    server = [(zmq.CURVE_SECRETKEY, private), (zmq.CURVE_SERVER, _number(1))]
    client = [(zmq.CURVE_PUBLICKEY, public), (zmq.CURVE_SERVERKEY, public)]
    return [*server], [*client, _patience()], public


def _patience() -> tuple[int, bytes]:
    """A peer that is only stopped answers no handshake. The watchdog has the deadline for it."""

    return zmq.HANDSHAKE_IVL, _number(0)


def _number(value: int) -> bytes:
    return struct.pack("i", value)
