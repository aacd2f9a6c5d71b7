"""The store of torchrun's agent, or that of the script's own process group."""

import json
import os
import sys
import time
from typing import Any

from distopt.base.errors import DistoptError
from distopt.world.store import Store


class TorchStore(Store):
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size, self._round = store, rank, size, 0
        # torchrun's store keeps the keys of the workers that it has restarted. Agents count their
        # restarts differently, so rank 0 tells each rank the prefix, in answer to a random name.
        self._name, self._prefix = os.urandom(16).hex(), ""
        self._own: Any = None
        self._answered: dict[int, bytes] = {}
        self._store.set(f"distopt/{rank}", self._name)

    @staticmethod
    def of_group(rank: int, size: int) -> "TorchStore":
        c10d = sys.modules["torch.distributed"].distributed_c10d
        return TorchStore(c10d._get_default_store(), rank, size)

    @staticmethod
    def of_agent(host: str, port: int, rank: int, size: int) -> "TorchStore":
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        return TorchStore(TCPStore(host, port, wait_for_workers=False), rank, size)

    def offer(self, own: Any) -> None:
        self._round, self._own = self._round + 1, json.dumps(own)

    def collect(self, seconds: float) -> list[Any] | None:
        try:
            values = self._look()
        except RuntimeError as error:
            raise DistoptError(f"torch.distributed's store has failed: {error}") from error
        if values is None:
            time.sleep(min(seconds, 0.005))
        return values

    def _look(self) -> list[Any] | None:
        store = self._store
        if self._rank == 0 and self._round == 1:
            self._answer_newcomers()
        if not self._prefix:
            if not store.check([f"distopt/for {self._name}"]):
                return None
            self._prefix = store.get(f"distopt/for {self._name}").decode()
        keys = [f"distopt/{self._prefix}/{self._round}/{rank}" for rank in range(self._size)]
        if self._own is not None:
            store.set(keys[self._rank], self._own)
            self._own = None
        return list(map(json.loads, store.multi_get(keys))) if store.check(keys) else None

    def _answer_newcomers(self) -> None:
        if self._store.check(keys := [f"distopt/{rank}" for rank in range(self._size)]):
            for rank, name in enumerate(self._store.multi_get(keys)):
                if self._answered.get(rank) != name:
                    self._answered[rank] = name
                    self._store.set(f"distopt/for {name.decode()}", self._name)
