"""A store that rank 0 serves at a known address, only until all ranks have come.

The port is then free again, for a process group of the script's own.
"""

import contextlib
import json
import secrets
import time
from typing import Any

import zmq

from distopt.base.errors import DistoptError
from distopt.world.store import Store
from distopt.world.zeromq.mesh import LARGEST_MESSAGE_BYTES, curve_keys

_LARGEST_OFFER_BYTES = 64 << 10
_LINGER_MILLISECONDS = 5000
_REPEAT_SECONDS = 2.0  # rank 0 may have been restarted, and have forgotten an offer


class _End(Store):
    def __init__(self, kind: int, secret: bytes, largest: int) -> None:
        self._context = zmq.Context[zmq.Socket[bytes]]()
        self._socket = socket = self._context.socket(kind)
        socket.linger, socket.maxmsgsize = _LINGER_MILLISECONDS, largest
        socket.curve_publickey, socket.curve_secretkey = curve_keys(secret)
        self._round = 0

    def close(self) -> None:
        self._context.destroy()


class Server(_End):
    def __init__(self, address: str, size: int, secret: bytes) -> None:
        super().__init__(zmq.ROUTER, secret, _LARGEST_OFFER_BYTES)
        self._address, self._size = address, size
        self._offers: dict[int, Any] = {}
        self._senders: dict[int, bytes] = {}
        socket = self._socket
        socket.curve_server, socket.router_handover, socket.backlog = True, True, 4096
        socket.ipv6 = "*" in address or "[" in address
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise DistoptError(
                f"Rank 0 cannot listen on {address} ({error.strerror}). Give the job a "
                "MASTER_PORT that is free, and only one process the rank 0."
            ) from error

    @property
    def advice(self) -> str:  # type: ignore[override]
        missing = [rank for rank in range(self._size) if rank not in self._offers]
        return f" Not yet at {self._address}: the ranks {missing!s:.200}."

    def offer(self, own: Any) -> None:
        self._round, self._offers = self._round + 1, {0: own}

    def collect(self, seconds: float) -> list[Any] | None:
        end = time.monotonic() + seconds
        while len(self._offers) < self._size:
            if (left := end - time.monotonic()) < 0 or not self._socket.poll(int(left * 1000)):
                return None
            sender, message, *_ = self._socket.recv_multipart()
            with contextlib.suppress(ValueError, TypeError, RecursionError):  # not from a rank
                self._take(sender, *json.loads(message))
        values = [self._offers[rank] for rank in range(self._size)]
        self._tell([*self._senders.values()], values)
        return values

    def _take(self, sender: bytes, round: int, rank: int, size: int, value: Any) -> None:
        if size != self._size:
            problem = f"The job's size is {self._size} on rank 0, but {size:d} on rank {rank:d}."
        elif rank not in range(1, size):
            return
        elif self._senders.setdefault(rank, sender) != sender:
            problem = f"Two processes claim to be rank {rank}."
        else:
            if round == self._round:
                self._offers[rank] = value
            return
        problem += " Give each process its own RANK, and each job its own MASTER_PORT."
        self._tell([sender, *self._senders.values()], problem)
        raise DistoptError(problem)

    def _tell(self, receivers: list[bytes], answer: list[Any] | str) -> None:
        message = json.dumps(answer).encode()
        for receiver in receivers:
            self._socket.send_multipart([receiver, message], copy=False)


class Client(_End):
    def __init__(self, address: str, rank: int, size: int, secret: bytes) -> None:
        super().__init__(zmq.DEALER, secret, LARGEST_MESSAGE_BYTES)
        self.advice = (
            f" Rank 0 is to be at {address}, with the same DISTOPT_SECRET; it names those who lack."
        )
        self._rank, self._size, self._message, self._repeat_at = rank, size, b"", 0.0
        socket = self._socket
        socket.curve_serverkey, socket.routing_id = (
            curve_keys(secret)[0],
            secrets.token_hex().encode(),
        )
        socket.linger, socket.reconnect_ivl, socket.reconnect_ivl_max = 0, 5, 100
        socket.ipv6 = "[" in address
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise DistoptError(f"{address!r} is no address. Correct MASTER_ADDR.") from error

    def offer(self, own: Any) -> None:
        self._round, self._repeat_at = self._round + 1, 0.0
        self._message = json.dumps([self._round, self._rank, self._size, own]).encode()

    def collect(self, seconds: float) -> list[Any] | None:
        if time.monotonic() > self._repeat_at:
            self._repeat_at = time.monotonic() + _REPEAT_SECONDS
            with contextlib.suppress(zmq.Again):
                self._socket.send(self._message, zmq.DONTWAIT)
        if not self._socket.poll(int(seconds * 1000)):
            return None
        if isinstance(answer := json.loads(self._socket.recv()), str):
            raise DistoptError(answer)
        return list(answer)
