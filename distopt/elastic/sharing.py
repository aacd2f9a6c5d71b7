"""Gives all ranks the snapshot of one. Only the arrays that differ on some rank travel."""

import numpy as np

from distopt import _core
from distopt.base.kinds import BROADCAST
from distopt.collectives.arguments import Max
from distopt.collectives.objects import broadcast_object
from distopt.elastic.arrays import KINDS
from distopt.elastic.snapshots import Snapshot
from distopt.training.active import ActiveRanks
from distopt.world.lifecycle import current_world
from distopt.world.objects import Bytes
from distopt.world.process_sets import global_process_set

_NAME = "the elastic state"
_BATCH_BYTES = 64 << 20  # the most that is staged for a GPU at a time, but for one large array


def share(own: Snapshot, root: int) -> Snapshot:
    """All ranks call this. If it raises, `own` is as it was."""
    world, is_root = current_world(), current_world().place.rank == root
    if world.place.size == 1:
        return own
    marks = [_mark_of(own, index) for index in range(len(own.arrays))]
    offer = (own.tree, own.forms, marks) if is_root else None
    tree, forms, wanted = broadcast_object(offer, root, _NAME)
    # A newcomer's optimizer has no state yet, so its arrays lie at other positions.
    held = dict(zip(zip(own.forms, marks, strict=True), own.arrays, strict=True))
    arrays = [held.get(key) for key in zip(forms, wanted, strict=True)]
    if is_root:
        arrays = own.arrays.copy()
    lacking = np.array([each is None for each in arrays], np.uint8)
    ranks = ActiveRanks(global_process_set, _NAME)
    due = np.flatnonzero(ranks.reduce(lacking, Max, "what is lacking")).tolist()
    while due:
        batch, room = dict[int, Bytes](), _BATCH_BYTES
        while due and room > 0:
            index, size = due[-1], wanted[due.pop()][0]
            batch[index] = own.bytes_of(index) if is_root else np.empty(size, np.uint8)
            room -= size
        world.engine.run(_core.Request(BROADCAST, list(batch.values()), None, _NAME, root=root))
        for index, data in batch.items():
            if arrays[index] is None:
                arrays[index] = KINDS[forms[index].kind].from_bytes(data, forms[index])
    kinds = [KINDS[form.kind] for form in forms]
    seen = set[int]()
    for index, array in enumerate(arrays):  # equal arrays must not become one
        if id(array) in seen:
            [arrays[index]] = kinds[index].copy([array], [None])
        seen.add(id(array))
    return Snapshot(tree, kinds, arrays)


def _mark_of(snapshot: Snapshot, index: int) -> tuple[int, int]:
    data = snapshot.bytes_of(index)
    return data.size, _core.fingerprint(data)
