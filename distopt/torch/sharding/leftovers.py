"""What a sharded step leaves in `p.grad`: the mean in this rank's parts, and its own elsewhere."""

import heapq
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.torch import launches
from distopt.torch.gradients.snapshot import first_nonzero, watch
from distopt.torch.memory import is_on_host
from distopt.torch.sharding.gradients import ShardedGradients, Wholes, clear_all_but_own
from distopt.torch.sharding.layout import Layout

_TRIAL_STEPS = 2
_EDITED_LATE = (
    "Gradients of the last sharded step were changed in place, but they were reduced only in this "
    "rank's parts. Call optimizer.zero_grad() before you write new ones, or change them after "
    "every step from the first on."
)


class Leftovers:
    """Makes them fit to be added to and averaged again.

    That takes a pass over them, which waits until they turn out to be kept. Only for a script
    that changes them after its first steps does it come at once.
    """

    def __init__(self) -> None:
        self._steps, self._script_changes_them = 0, False

    def leave(self, parts: ShardedGradients, is_complete: bool) -> Callable[[], None]:
        """Returns what must run before the next pass."""
        layout, computes, factor = parts.layout, parts.computes, parts.factor * parts.layout.size
        self._steps += is_complete
        is_at_once = is_complete and (self._steps <= _TRIAL_STEPS or self._script_changes_them)
        if is_at_once:
            _spread(layout, parts.wholes, factor)
        watch([whole for _, whole in parts.wholes])  # a script may write through `.data`
        left = [(i, weakref.ref(whole), whole._version) for i, whole in parts.wholes]

        def look_back() -> None:
            kept, written, new = [], [], []
            for position, reference, version in left:
                if (gradient := computes[position].grad) is None:
                    continue
                if gradient is not reference():
                    new.append(gradient)
                elif gradient._version != version:
                    written.append(gradient)
                else:
                    kept.append((position, gradient))
            if is_at_once:
                self._script_changes_them = self._script_changes_them or _any([*written, *new])
                return
            # A script that clears them in place should pay for no pass, and no wait for a GPU.
            if _any(heapq.nsmallest(2, filter(is_on_host, written), Tensor.numel)):
                raise DistoptError(_EDITED_LATE)
            _spread(layout, kept, factor)

        return look_back


def _any(gradients: list[Tensor]) -> bool:
    return first_nonzero(gradients, range(len(gradients))) is not None


@torch.no_grad()
def _spread(layout: Layout, wholes: Wholes, factor: float) -> None:
    """Afterwards, the mean over the ranks is the gradient that the step has used."""
    clear_all_but_own(layout, wholes)
    gradients: list[Tensor] = [whole for _, whole in wholes]
    for alike in launches.alike(gradients):
        torch._foreach_mul_(alike, factor)
