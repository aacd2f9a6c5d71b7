"""Refuses a loop in which a commit's place in the data does not match its updates."""

import weakref
from collections.abc import Callable, Sequence

from distopt.base.errors import DistoptError
from distopt.training.batches import sampler as samplers
from distopt.training.batches.sampler import BatchSampler


class OrderGuard(samplers.Observer):
    """The fault is in the loop's shape, so it watches only until one commit has been right."""

    def __init__(self, watched: Sequence[BatchSampler], progress: Callable[[], object]) -> None:
        self._samplers, self._progress = watched, progress
        self._places, self._at_start = self._present_places(), progress()
        self._at_last_batch: object = None
        self._is_watching = True
        for sampler in watched:
            samplers.observers[sampler] = weakref.ref(self)

    def on_batch(self) -> None:
        if self._is_watching:
            self._at_last_batch = self._progress()

    def on_rewind(self, epoch: int) -> None:
        if self._is_watching and self._present_places() == self._places:
            raise DistoptError(
                f"The state was restored after epoch {epoch}, which set_epoch() would now repeat. "
                "Let the sampler count the epochs: `while sampler.epoch < epochs:`."
            )

    def check(self, commits: bool) -> None:
        if not (self._is_watching and (progress := self._progress())):
            return
        if progress == self._at_last_batch:
            raise DistoptError(
                "The state is committed after the sampler has given out a batch, but before the "
                "optimizer shows any work on it, so a recovery would skip those samples. Call "
                "commit() and check_host_updates() at the end of the loop's body. In a stateless "
                "loop, assign the values to their variables first."
            )
        if commits and progress != self._at_start:
            if self._present_places() == self._places:
                raise DistoptError(
                    "The optimizer has made an update, but the sampler has not moved, so a "
                    "recovery would repeat samples. Take the batches from sampler.steps(loader)."
                )
            self._is_watching = False

    def _present_places(self) -> list[object]:
        return [sampler.state_dict() for sampler in self._samplers]
