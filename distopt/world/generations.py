"""Takes a rank of an elastic job from one generation to the next."""

import contextlib
from collections.abc import Callable, Iterator

from distopt.base.errors import PeerLostError
from distopt.world import lifecycle, registry

_start_hooks: list[Callable[[], None]] = []
_leave_hooks: list[Callable[[], None]] = []


def on_start(hook: Callable[[], None]) -> Callable[[], None]:
    """Has `hook` called before each generation trains. Traced graphs hold the old ranks."""
    _start_hooks.append(hook)
    return hook


def on_leave(hook: Callable[[], None]) -> Callable[[], None]:
    """Has `hook` called between two generations, when every collective fails at once."""
    _leave_hooks.append(hook)
    return hook


def start() -> None:
    for hook in _start_hooks if lifecycle.seat() else ():
        hook()


def is_loss(error: BaseException) -> bool:
    """Whether an elastic job can go on after it. Frameworks wrap our errors in their own."""
    if lifecycle.seat() is None or isinstance(error, PeerLostError):
        return lifecycle.seat() is not None
    if not lifecycle.is_initialized() or lifecycle.is_newcomer():
        return False
    world = lifecycle.current_world()
    has_news = world.bootstrap and world.bootstrap.network().lost() is not None
    return bool(has_news or world.engine.has_lost_a_rank)


def leave() -> None:
    """Waits for no other rank. Afterwards nothing of this generation touches a tensor."""
    if (seat := lifecycle.seat()) is None or lifecycle.is_newcomer():
        return
    groups = [*registry.groups(), lifecycle.current_world()]
    for group in groups:
        group.engine.end_generation()
    for group in groups:
        group.engine.wait_until_closed()
        group.engine.withdraw()
    seat.hang_up()
    for group in groups:
        group.close()
    lifecycle.enter_generation(None)
    for hook in _leave_hooks:
        hook()


def join_next(is_stopping: Callable[[], bool]) -> None:
    """A rank that `is_stopping` does not wait until there are enough."""
    seat = lifecycle.seat()
    assert seat
    lifecycle.enter_generation(seat.join(is_stopping))
    lifecycle.resume_timeline()


@contextlib.contextmanager
def left_to_the_state() -> Iterator[None]:
    """For a broadcast before `elastic.run`, which a newcomer skips: the state will bring it all."""
    try:
        yield
    except PeerLostError:
        if (seat := lifecycle.seat()) is None or seat.commit >= 0:
            raise
        leave()
