"""Runs requests on the engine, at once or behind a handle."""

import itertools
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from distopt import _core
from distopt.base.kinds import BARRIER
from distopt.collectives.arguments import check_name
from distopt.world import lifecycle
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

Result = TypeVar("Result")


class Runner(Protocol):
    """An engine, or what stands before one for the tensors that it does not move itself."""

    def run(self, request: _core.Request, /) -> None: ...
    def submit(self, request: _core.Request, /) -> None: ...
    def poll(self, request: _core.Request, /) -> bool: ...
    def wait(self, request: _core.Request, /) -> None: ...


class Call(Generic[Result]):
    """A request, and how to turn its outcome into what the caller gets."""

    __slots__ = ("engine", "finish", "key", "request")

    def __init__(
        self,
        engine: _core.Engine,
        kind: int,
        name: str,
        request: _core.Request,
        finish: Callable[[], Result],
    ) -> None:
        self.engine: Runner = engine
        self.key = (engine, kind, free_name(engine, kind, name)) if name else None
        self.request = request
        self.finish = finish

    def run(self) -> Result:
        self.engine.run(self.request)
        return self.finish()

    def submit(self, then: Callable[[Result], Any] | None = None) -> int:
        """Returns a handle, for which `synchronize` gives `then(result)`."""
        self.engine.submit(self.request)
        handle = next(_handles)
        _in_flight[handle] = (self, then)
        if self.key:
            _names_in_flight.add(self.key)
        return handle


_handles = itertools.count(1)
_in_flight: dict[int, tuple[Call[Any], Callable[[Any], Any] | None]] = {}
_names_in_flight: set[tuple[_core.Engine, int, str]] = set()


def free_name(engine: _core.Engine, kind: int, given: object) -> str:
    name = check_name(given)
    if (engine, kind, name) in _names_in_flight:
        raise ValueError(
            f"The name {name!r} belongs to a collective that is still in flight. "
            "Call synchronize() on its handle first, or choose another name."
        )
    return name


def _look_up(handle: int) -> tuple[Call[Any], Callable[[Any], Any] | None]:
    if lifecycle.is_worker():
        lifecycle.current_world()  # says why not
    if not isinstance(handle, int) or handle not in _in_flight:
        raise ValueError(
            f"handle must come from an *_async call and be synchronized once, but is {handle!r}."
        )
    return _in_flight[handle]


def is_spent(handle: int) -> bool:
    return type(handle) is int and handle not in _in_flight


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return without waiting."""
    call, _ = _look_up(handle)
    return call.engine.poll(call.request)


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous collective, and returns what its blocking form returns.

    Until then its tensors must be left alone. The handle is spent, even if this raises.
    """
    call, then = _look_up(handle)
    del _in_flight[handle]
    try:
        call.engine.wait(call.request)
    finally:
        if call.key:
            _names_in_flight.discard(call.key)
    result = call.finish()
    return then(result) if then else result


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it. It does not wait for asynchronous collectives."""
    require_same("", "", process_set)


def require_same(name: str, text: str, process_set: ProcessSet) -> None:
    """A barrier that raises `MismatchError` on every rank unless all pass the same `text`."""
    request = _core.Request(BARRIER, [], None, name)
    request.context = text
    group_of(process_set).engine.run(request)
