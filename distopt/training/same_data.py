"""The warning for ranks that all train on the same samples."""

import weakref

from distopt.base.log import logger
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

_warned: weakref.WeakSet[Group] = weakref.WeakSet()


def warn(process_set: ProcessSet) -> None:
    """The set's first rank logs it, once. It is no error, since a benchmark may mean to."""
    group = group_of(process_set)
    if group.place.rank == 0 and group not in _warned:
        _warned.add(group)
        logger.warning(
            "All %d ranks are training on the same data, so together they learn no more than one. "
            "Give each rank its own share, with split() in Keras, a DistributedSampler or "
            "distopt's BatchSampler in PyTorch, or data[rank()::size()]. If the inputs are noise, "
            "give each rank its own seed.",
            group.place.size,
        )
