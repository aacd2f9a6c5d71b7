"""The first stage: the backward passes between two updates, and the state of their gradients.

It also guards against the one error that the replica's check cannot see, because all ranks would
share its result: an edit of gradients that are not yet reduced.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.collectives.compression import NoCompression
from distopt.torch.gradients.hooks import Hooks
from distopt.torch.gradients.local import LocalGradients, scale_gradients
from distopt.torch.gradients.parameters import Parameters
from distopt.torch.gradients.snapshot import (
    Change,
    Gradients,
    Snapshot,
    first_nonzero,
    read,
    unwatch,
)
from distopt.torch.gradients.weighting import Source, Unit, Weighting
from distopt.torch.memory import is_on_host


class State(enum.Enum):
    """What the gradients hold."""

    FRESH = enum.auto()  # no pass since the window began; the script may assign gradients itself
    LOCAL = enum.auto()  # passes that the other ranks have not seen
    REDUCED = enum.auto()  # the same on every rank


_UPDATES_THAT_READ = 2  # also on a device, where reading a value makes the host wait

MIXED = (
    "The gradients mix passes of optimizer.backward() with those of loss.backward() or of another "
    "optimizer's backward(), which are weighted differently. Use one of them for all passes of an "
    "update, on every rank, and call zero_grad() after a pass that is not meant for this optimizer."
)
_UNSEEN_EDIT = (
    "The gradients were changed before step() while they held only this rank's share. Their "
    "parameters were converted or swapped after wrapping, created by a lazy module, or put into "
    "param_groups directly, so backward() did not exchange them. Convert or run the model before "
    "you wrap the optimizer, or call optimizer.synchronize() before you clip."
)
_CUT_SHORT = (
    "A backward pass or step failed halfway, so the gradients are incomplete. Call zero_grad(), "
    "and repeat or skip the passes of this update."
)


class Window:
    def __init__(self, parameters: Parameters, hooks: Hooks, passes_per_step: int) -> None:
        self.parameters, self.hooks, self.rule = parameters, hooks, parameters.rule
        self.passes_per_step = passes_per_step
        self.counts_passes = True  # outside `no_sync()`
        self.waits_for_step = False  # as a sharded optimizer does
        self.updates = self.all_passes = 0
        self.unit = Unit()

        self.state = State.FRESH
        self.passes = 0
        self.has_plain_passes = False
        self.weighting: Weighting | None = None
        # Passes count towards the total even if they miss this optimizer's parameters.
        self.weight_by_source: defaultdict[Source, float] = defaultdict(float)
        self.total_weight: float | None = None  # over all ranks, after a weighted exchange
        self.holds_reduced = False  # some of what the gradients hold has been exchanged
        self.fault: str | None = None  # why the gradients are unusable until they are cleared

        self._snapshot: Snapshot | None = None
        self._restore_parts: Callable[[], None] | None = None
        self._local = LocalGradients(parameters)
        self._would_count_twice = False
        self._others_have_stepped = False

    @property
    def source(self) -> Source | None:
        return self.weighting.source if self.weighting else None

    def gradients(self) -> list[Tensor | None]:
        return [param.grad for param in self.parameters.exchanged]

    def read(self, checks_values: bool = False) -> tuple[list[Tensor | None], Snapshot]:
        return read(self.parameters.exchanged, checks_values)

    def own_weight(self) -> float:
        """How much this rank's passes count."""
        weighting = self.weighting
        return self.weight_by_source[weighting.source] if weighting else self.has_plain_passes

    def is_scaled_up(self) -> bool:
        """By a loss scale, or by a unit that lagged."""
        weighting = self.weighting
        return bool(weighting and (weighting.scale or weighting.multiplier * self.unit.wanted > 1))

    def is_in_last_pass(self) -> bool:
        """Whether the exchange follows it at once."""
        return self.is_filled_by_pass() and not self.waits_for_step

    def is_filled_by_pass(self) -> bool:
        return self.counts_passes and self.passes + 1 >= self.passes_per_step

    def follow_parameters(self) -> None:
        self.hooks.move_to([*self.parameters.exchanged, *self.parameters.local])
        self.set_passes_per_step(self.passes_per_step)

    def set_passes_per_step(self, passes: int) -> None:
        self.passes_per_step = passes
        # A single averaged pass is exchanged whatever came before it, and needs no look back.
        if passes > 1 or not self.rule.can_repeat or self.parameters.local:
            self.hooks.announce_passes()

    # Passes

    def before_pass(self) -> None:
        if self._snapshot or self._restore_parts:
            self._look_back()
        self._local.undo_division()

    def before_weighted_pass(self) -> None:
        self._restore_parts = None  # `adopt` drops what an earlier update has left
        self.before_pass()

    def begin_plain_pass(self) -> None:
        if self.waits_for_step and self.state is State.LOCAL and self._snapshot:
            self._check_unannounced_pass()
        self.state, self._snapshot, self.has_plain_passes = State.LOCAL, None, True
        self._would_count_twice |= self.holds_reduced and not self.rule.can_repeat
        if self.weighting:
            self.fault = MIXED

    def begin_weighted_pass(
        self, loss: Tensor, weight: float, source: Source, scale: float | None
    ) -> bool:
        """Returns whether it is the window's first."""
        self.before_weighted_pass()
        is_first = self.weighting is None
        is_narrow = scale or self.rule.compression is not NoCompression
        may_shrink = is_first and bool(is_narrow or self.parameters.has_float16)
        unit = self.unit.for_pass(loss, weight, self.rule.is_alone, may_shrink)
        weighting = Weighting(source, (scale or 1) / unit, scale)
        if refusal := self._conflict_with(weighting):
            raise DistoptError(refusal)
        if self.counts_passes and self.passes >= self.passes_per_step:
            raise DistoptError(
                f"This is backward pass {self.passes + 1} since the last step() or zero_grad(), "
                f"but backward_passes_per_step is {self.passes_per_step}. Call step(), or raise "
                "that limit."
            )
        self.adopt(weighting)
        return is_first

    def expect_foreign_pass(self) -> None:
        """Another optimizer's weighted pass is about to run, and may reach these parameters."""
        self.hooks.announce_passes()
        if self._snapshot is None:
            return
        gradients, now = self.read()
        if not self._is_taken_as_unchanged(now) and self._were_cleared(gradients, now):
            self.clear()

    def adopt(self, weighting: Weighting) -> None:
        """Brings the gradients into the form that weighted passes add to."""
        self.fault, parameters = self._conflict_with(weighting), self.parameters
        if self.weighting is None:
            # What an earlier update has left is no part of this one's mean.
            left = first_nonzero(self.gradients(), parameters.smallest_first)
            if not self.fault and (left is not None or self._local.hold_values()):
                for param in (*parameters.exchanged, *parameters.local):
                    param.grad = None
        elif (factor := weighting.multiplier / self.weighting.multiplier) != 1:
            scale_gradients([*parameters.exchanged, *parameters.local], factor)
        self.weighting, self.state, self._snapshot = weighting, State.LOCAL, None

    def end_pass(self) -> bool:
        """Returns whether the exchange is due."""
        is_last = self.is_in_last_pass()
        self.passes += self.counts_passes
        self.all_passes += 1
        if is_last and not (self._would_count_twice or self.weighting or self.fault):
            return True
        if not self.counts_passes:  # the next pass must look back for an edit
            self.hooks.announce_passes()
        self._snapshot = self._guard()
        return False

    def rescale(self, factor: float) -> None:
        """Multiplies the plain passes so far, for a window that turns out to be short."""
        if self.state is State.LOCAL and not self.weighting:
            self.before_pass()
            scale_gradients([*self.parameters.exchanged, *self.parameters.local], factor)
            self._snapshot = self._guard()

    def fail_pass(self) -> None:
        self.fault = _CUT_SHORT
        self._snapshot = self._guard()

    # Around the exchange

    def check_unhooked(self, params: list[Tensor]) -> None:
        """Each further pass has counted once in their gradients' versions, as an edit would."""
        versions = [param.grad._version for param in params if param.grad is not None]
        is_edited = versions and min(versions) >= self.passes_per_step
        if is_edited and not self.rule.is_alone and self.state is not State.REDUCED:
            self.fault = _UNSEEN_EDIT

    def unreduced_gradients(self, is_required: bool) -> tuple[Gradients, Snapshot] | None:
        """None if nothing is left to send, unless the other ranks require an exchange."""
        gradients, now = self._look_back(is_due=True)
        if self.fault:
            raise DistoptError(self.fault)
        if self._would_count_twice or self._is_stale(gradients, now, is_required):
            raise DistoptError(
                f"With op={self.rule.op.name}, gradients that were already reduced would count "
                f"once per rank, and backward_passes_per_step is {self.passes_per_step}. Clear the "
                "gradients after each step, and set backward_passes_per_step to the number of "
                "backward calls between steps, or use op=Average."
            )
        unwatch(gradients)
        if self.state is not State.REDUCED or is_required:
            return gradients, now
        self._local.redo_division()  # torch.autograd.grad() announces a pass, and makes none
        # The script may have assigned gradients, or added parameters, since the exchange.
        assert self._snapshot
        late = set(self._snapshot.find(Change.NEW if self.rule.can_repeat else Change.ADDED, now))
        if not late:
            return None
        return [each if i in late else None for i, each in enumerate(gradients)], now

    def note_reduced(self, in_place: Snapshot | None, others_have_stepped: bool) -> None:
        """`in_place` is of the gradients before the exchange, if that has replaced none."""
        self.state, self.holds_reduced = State.REDUCED, True
        self._others_have_stepped = others_have_stepped
        self._snapshot = self._guard() if others_have_stepped else in_place or self.read()[1]

    def note_scattered(self, overwrites: bool) -> None:
        """A sharded exchange has sent each part of the gradients to one rank only."""
        self._snapshot = None
        self.holds_reduced |= overwrites

    def leave_parts(self, restore: Callable[[], None]) -> None:
        """Only this rank's parts of the gradients are reduced. If they are kept, `restore` runs."""
        self._restore_parts = restore
        self.hooks.announce_passes()

    def divide_local(self, divisor: float) -> None:
        """As in the mean of the ranks' losses, of which only one depends on these parameters."""
        self._local.divide(divisor or 1)

    # The end

    def end_update(self) -> None:
        self.updates += 1
        self._local.end_update()
        self._begin()
        self._snapshot = None if self.rule.can_repeat else self._guard()

    def clear(self) -> None:
        self._begin()
        self._snapshot = self._restore_parts = None
        self._local.clear()
        self.holds_reduced = self._would_count_twice = False

    def restart(self) -> None:
        self.updates, self.unit = 0, Unit()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for param in self.parameters.held:
            param.grad = None
        self.clear()

    # What the script has done to the gradients

    def _conflict_with(self, weighting: Weighting) -> str | None:
        """Why a weighted pass cannot be added to the gradients."""
        if self.has_plain_passes or (self.weighting or weighting).source != weighting.source:
            return MIXED
        if self.state is State.REDUCED:
            return (
                "backward() was called after synchronize() had averaged this update's gradients. "
                "Call step() or zero_grad() first."
            )
        return self.fault

    def _guard(self) -> Snapshot:
        gradients, snapshot = self.read()
        snapshot.guard(gradients, self.parameters.smallest_first, self.may_read())
        return snapshot

    def may_read(self) -> bool:
        first = self.parameters.exchanged[:1]
        return self.updates < _UPDATES_THAT_READ or all(map(is_on_host, first))

    def _is_taken_as_unchanged(self, now: Snapshot, is_due: bool = False) -> bool:
        """Values are read only where they matter, or cost nothing."""
        before = self._snapshot
        if before is None or self.state is State.FRESH:
            return False
        if not before.is_guard:
            # Reduced gradients are the same on all ranks, cleared in place or not.
            return is_due and (
                before.looks_like(now)
                or not (self.may_read() or before.find(Change.NEW | Change.DROPPED, now))
            )
        is_short_window = is_due and self.has_plain_passes and self.state is State.LOCAL
        may_be_unscaled = is_short_window and not self.waits_for_step  # by a GradScaler
        return not (self.may_read() or may_be_unscaled) and before.looks_like(now)

    def _begin(self) -> None:
        self.state, self.passes = State.FRESH, 0
        self.has_plain_passes = self._others_have_stepped = False
        self.weighting = self.total_weight = self.fault = None
        self.weight_by_source.clear()

    def _look_back(self, is_due: bool = False) -> tuple[list[Tensor | None], Snapshot]:
        """Acts on what the script has done to the gradients since the last pass or exchange."""
        if self._restore_parts and not self.fault:
            self._restore_parts()
            self._restore_parts = None
        gradients, now = self.read(is_due and self.state is not State.REDUCED)
        if (before := self._snapshot) is None or self._is_taken_as_unchanged(now, is_due):
            return gradients, now
        if self._were_cleared(gradients, now):
            self.clear()
        elif before.is_guard and self.state is not State.FRESH:
            is_weighted = self.weighting and self.state is State.LOCAL
            wanted = Change.EDITED | Change.ADDED if is_weighted else Change.EDITED
            if edited := before.find(wanted, now):
                raise DistoptError(self._explain_edit(self.parameters.labels[edited[0]]))
        return gradients, now

    def _check_unannounced_pass(self) -> None:
        """One gradient of a further pass has arrived. Any other change is the script's."""
        self.hooks.announce_passes()
        if self._snapshot and self._snapshot.is_guard:
            gradients, now = self.read()
            edited = self._snapshot.find(Change.EDITED, now)
            # Slices of one tensor, as torch.cat gives, have one version counter.
            tensors = (gradients[i] for i in edited if first_nonzero(gradients, [i]) is not None)
            if len({_memory_of(tensor) for tensor in tensors if tensor is not None}) > 1:
                self.fault = self._explain_edit(self.parameters.labels[edited[0]])

    def _were_cleared(self, gradients: Gradients, now: Snapshot) -> bool:
        if first_nonzero(gradients, self.parameters.smallest_first) is not None:
            return False
        before = self._snapshot
        if before and before.is_guard and self.state is State.LOCAL and before.was_all_zero():
            # A pass can give zeros, as when every token is masked, and still counts.
            return bool(before.find(Change.EDITED | Change.DROPPED, now))
        return not self._others_have_stepped and self.total_weight != 0

    def _is_stale(self, gradients: Gradients, now: Snapshot, is_required: bool) -> bool:
        """Whether reduced gradients are about to be sent as if they were this rank's own."""
        if self.rule.can_repeat or self.state is State.LOCAL:
            return False
        if self.state is State.REDUCED:
            return is_required
        if not (self._snapshot and self._snapshot.is_guard):
            return False
        changed = set(self._snapshot.find(Change.ANY, now))
        return any(each is not None and i not in changed for i, each in enumerate(gradients))

    def _explain_edit(self, label: str) -> str:
        if self.waits_for_step and self.state is State.LOCAL:
            return (
                f"The gradient of {label!r} was changed before step(), but with shard=True it "
                "holds only this rank's share until then. Use clip= in place of clip_grad_norm_, "
                "and loss_scale= in place of a GradScaler."
            )
        if self.state is State.LOCAL:
            cause = (
                f"after {self.passes} of {self.passes_per_step} backward passes, while it held "
                "only this rank's share"
            )
        else:
            cause = "on this rank, but ranks that made fewer backward passes have already stepped"
        return (
            f"The gradient of {label!r} was changed {cause}. Call optimizer.synchronize() on every "
            "rank before you clip, unscale or otherwise edit gradients."
        )


def _memory_of(gradient: Tensor) -> int:
    return id(gradient) if gradient.is_sparse else gradient.untyped_storage().data_ptr()
