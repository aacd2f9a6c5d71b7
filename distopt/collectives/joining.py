"""`join()`, and the hooks by which the adapters take part in it."""

from collections.abc import Callable, Mapping

from distopt import _core
from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.base.kinds import BARRIER
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, registered

_before_join: list[Callable[[], None]] = []
_after_join: list[Callable[[Mapping[ProcessSet, int]], None]] = []


def before_join(hook: Callable[[], None]) -> None:
    """Has `join()` call `hook` first, while this rank can still make requests of its own."""
    _before_join.append(hook)


def after_join(hook: Callable[[Mapping[ProcessSet, int]], None]) -> None:
    """Has `join()` call `hook` last.

    It gets the last member to join of each set that this rank is in, as a rank of the whole job.
    """
    _after_join.append(hook)


def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and waits until every rank has said so.

    Meanwhile the others' allreduces and barriers complete without it, also in its process sets;
    their other collectives raise `DistoptError`. Returns the rank that joined last. `device` is
    accepted for Horovod's scripts, and not needed.
    """
    check_integer("device", device, -1)
    groups = {each: group_of(each) for each in registered().values() if each.included()}
    for prepare in _before_join:
        prepare()
    for group in groups.values():
        group.flush()

    last = shadow(groups)
    for hook in _after_join:
        hook(last)
    return last[global_process_set]


def shadow(groups: Mapping[ProcessSet, Group]) -> dict[ProcessSet, int]:
    """Shadows the others' collectives until all have joined. Returns each set's last rank.

    Even if it raises, this rank is no longer joined anywhere.
    """
    requests: dict[ProcessSet, _core.Request] = {}
    errors: list[DistoptError] = []
    # The sets come first, so that every rank has joined them by the time the whole job has.
    for each in reversed(list(groups)):
        request = _core.Request(BARRIER, [], None, "")
        request.joins = True
        try:
            groups[each].engine.submit(request)
            requests[each] = request
        except DistoptError as error:
            errors.insert(0, error)
    for each, request in reversed(requests.items()):
        try:
            groups[each].engine.wait(request)
        except DistoptError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return {each: requests[each].last_to_join for each in groups}
