"""Schedulers and `GradScaler`s, which follow an optimizer's steps without its knowing them."""

import gc
import numbers
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim.lr_scheduler import LRScheduler

from distopt.base.log import logger
from distopt.collectives.objects import broadcast_object
from distopt.world.process_sets import ProcessSet


def broadcast_followers(optimizers: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    """Brings them to where they are on `root_rank`. All ranks of the set call this."""
    own = _find(optimizers)
    if any(len(alike) > 1 for alike in own.values()):
        own.clear()
        gc.collect()  # one that the script has dropped does not count
        own = _find(optimizers)
    states = {key: list(map(_state_of, alike)) for key, alike in own.items()}
    for key, latest in broadcast_object(states, root_rank, "join", process_set).items():
        if len(alike := own.get(key, [])) == len(latest) == 1:
            _load(alike[0], latest[0])
        elif any(state not in latest for state in states.get(key, ())):
            logger.warning(
                "A %s has missed steps in join(), and cannot catch up since there are several. "
                "Give each the state_dict() that it has on the rank that join() returns.",
                type(alike[0]).__name__,
            )


def rewind_scalers(optimizer: Any) -> None:
    """For a `step()` that raises: its scaler would take the next gradients as unscaled already."""
    for each in gc.get_objects():
        states = each._per_optimizer_states if _is_scaler(each) and each.is_enabled() else {}
        if id(optimizer) in states:
            for state in states.values():
                state["stage"] = OptState.READY


def _is_scaler(candidate: Any) -> bool:
    return issubclass(type(candidate), GradScaler)


def _find(optimizers: Sequence[Any]) -> dict[tuple[Any, ...], list[Any]]:
    """By a key that is the same on all ranks."""
    kinds = (LRScheduler, GradScaler)
    objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    # The parts of a SequentialLR or ChainedScheduler are often of one class.
    parts = {
        id(part): (type(whole).__name__, position)
        for whole in objects
        for position, part in enumerate(getattr(whole, "_schedulers", ()))
    }
    positions = {id(optimizer): position for position, optimizer in enumerate(optimizers)}
    found = defaultdict(list)
    for each in objects:
        position = positions.get(id(getattr(each, "optimizer", None)))
        if each.is_enabled() if isinstance(each, GradScaler) else position is not None:
            found[position, type(each).__name__, parts.get(id(each))].append(each)
    return found


def _state_of(follower: Any) -> dict[str, Any]:
    """A scheduler's `state_dict()` may hold functions, or the optimizer by way of another."""
    if isinstance(follower, GradScaler):
        return follower.state_dict()
    return {name: value for name, value in vars(follower).items() if _is_plain_data(value)}


def _load(follower: Any, state: dict[str, Any]) -> None:
    if isinstance(follower, GradScaler):
        follower.load_state_dict(state)
    else:
        vars(follower).update(state)


def _is_plain_data(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, numbers.Real | str)
