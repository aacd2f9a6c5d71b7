"""Checks at each update that the ranks hold the same replica."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from distopt.base.errors import MismatchError
from distopt.collectives.arguments import Adasum
from distopt.torch.gradients.allreduce import Flags
from distopt.torch.gradients.rule import Rule
from distopt.torch.gradients.window import State, Window
from distopt.torch.optimizer_state import STATE
from distopt.torch.optimizer_tensors import compute_params_of
from distopt.torch.replica.given import Model
from distopt.torch.replica.local import Local
from distopt.torch.replica.modules import holding
from distopt.torch.replica.observer import Observer
from distopt.torch.replica.optimizers import NOT_HYPER_PARAMETERS
from distopt.torch.replica.parts import Parts
from distopt.torch.replica.passes import MOVED_APART, DataWatch, WeightWatch, first_bytes_of
from distopt.torch.replica.statistics import Statistics
from distopt.torch.replica.tensors import TorchTensors
from distopt.training import same_data
from distopt.training.active import ActiveRanks
from distopt.training.comparison import Leaf, compare, mismatch
from distopt.training.replica import Replica
from distopt.world.group import Group

_MOST_PASSES_AT_FIRST, _MOST_PASSES = 2, 60
_SETTINGS = ("group", "attached")  # how their keys begin
_CAUSES_FOR_SETTINGS = (
    "Likely causes: a scheduler, such as ReduceLROnPlateau, is given this rank's own loss and not "
    "allreduce(loss); a scheduler or checkpoint was resumed on one rank alone; or a scheduler or "
    "count of steps fell behind in join(), which optimizer.attach(scheduler) prevents."
)
_CAUSES_FOR_GRADIENTS = (
    "It was the same after backward. Likely causes: it was clipped by a norm over more parameters "
    "than wrapped optimizers hold; a rank's own values were added to it; or a GradScaler fell "
    "behind in join(), which optimizer.attach(scaler) prevents."
)
_CAUSES_FOR_TENSORS = (
    "Likely causes: a checkpoint was loaded on one rank alone; the optimizer was wrapped without "
    "the model, so frozen layers and buffers start differently; weights were set from a rank's own "
    "batch, by a layer in forward, or in a hook; a second optimizer is not wrapped; or gradients "
    "were clipped over more parameters than wrapped optimizers hold."
)
_NOT_APPLIED = "This update was not applied, and its gradients were dropped."
_REMEDY = (
    "The gradients were dropped. To go on, call optimizer.broadcast_replica() on all ranks. If it "
    "is meant to differ, name it in DistributedOptimizer(..., local=[...])."
)


class _Fingerprints(NamedTuple):
    """What the ranks compare. None agrees with any."""

    optimizer: int
    abstains: int
    replica: int
    first_bytes: int | None
    moved_to: int | None
    gradients: int | None  # a few, where the script may have edited them since the exchange
    data: int | None


class ReplicaCheck:
    """It holds neither the optimizer nor its window, which the script may drop."""

    def __init__(
        self, optimizer: Any, model: Model, names: Mapping[int, str], local: Local, rule: Rule
    ) -> None:
        self.parts = Parts(optimizer, names, local, rule.everyone)
        if model is not None:
            self.parts.add_model(model if isinstance(model, nn.Module) else holding(model))
        self.number: Callable[[], int] = int  # the optimizer's, once it has one
        self.first_bytes: int | None = None  # of all weights, where a sharded step has read them
        self._optimizer, self._rule = weakref.ref(optimizer), rule
        self._ranks = ActiveRanks(rule.process_set, "the check of the replica")
        self._tensors, ignored = TorchTensors(), NOT_HYPER_PARAMETERS | local.names
        self._replica = Replica(self.parts.entries, self._ranks, self._tensors, ignored)
        self._statistics = Statistics(self._ranks)
        self.parts.unchecked = self._statistics.keys
        self._weights, self._data = WeightWatch(), DataWatch()
        self._observer: Observer | None = None
        self._needs_model = not isinstance(model, nn.Module)
        self._group: Group | None = None
        self._held: list[Tensor] = []
        self._groups = 0
        self._is_whole = True  # whether the present check covers everything
        self._begun: _Fingerprints | None = None
        self._is_done = False  # for the update that follows the last exchange
        self._is_ahead = False
        self._stepless = 0  # exchanges since the last `step()`
        # Under Adasum, each rank has an optimizer of its own.
        self._shares_gradients = rule.op is not Adasum
        self.parts.held.shares_settings = self.parts.checks_attached = self._shares_gradients
        self.share_state(True)

    def start(self, is_copy: bool) -> None:
        """Once the ranks are meant to be equal. A copy observes only once it is used."""
        if not self._rule.is_alone:
            self.note_agreement()
        if not is_copy and self._rule.has_peers:
            self._observe()

    def sync(self, root_rank: int) -> None:
        """All ranks call this, when some have missed updates or have parted."""
        self.take_observed()
        self.parts.sync(root_rank)
        self._restart()
        self.note_agreement()

    def restart(self) -> None:
        """For a new generation."""
        _waiting.pop(self, None)
        self._group, self._data = None, DataWatch()
        self._restart()
        self.end()

    def note_agreement(self) -> None:
        """After a sync."""
        self._statistics.note_agreement(self.parts.list_slots().values())
        self.reset()

    def reset(self) -> None:
        """The next check covers everything. One rank may call this alone."""
        self.parts.forget_entries()
        self._replica.reset()

    def share_state(self, is_whole: bool, partial: frozenset[int] = frozenset()) -> None:
        """A sharded optimizer's state is not whole, nor are the weights with `partial` ids."""
        is_shared = self._shares_gradients and STATE not in self.parts.local.names
        self.parts.held.shares_state, self.parts.held.partial_ids = is_whole and is_shared, partial
        self.reset()

    def note_pass(self, window: Window) -> None:
        """Before the window counts it."""
        if self._needs_model and not window.rule.is_local and window.rule.has_peers:
            self._observe()
        if window.rule.is_alone:
            return
        is_last = window.is_in_last_pass() and not window.weighting
        if self._data.updates_left:
            self._data.note_pass(window.gradients())
        if (self._weights.is_watching or not is_last) and window.may_read():
            self._weights.note_pass(
                window.parameters.exchanged, window.counts_passes, not window.passes
            )

    def is_moved_on_purpose(self, window: Window) -> bool:
        """As by SAM's first step after a pass inside `no_sync()`."""
        return self._weights.is_moved_on_purpose(window.parameters.exchanged)

    def after_exchange(self, window: Window, flags: Flags) -> None:
        if window.rule.is_alone:
            return
        self._weights.note_exchange()
        _waiting[self] = weakref.ref(window)
        # Where only some ranks are in step() already, the others may have more to do before.
        is_now = bool(flags.in_step and flags.before_step)
        self._stepless = 0 if flags.in_step else self._stepless + 1
        # Some loops, such as SAM's, never call step(). Others make several passes before it.
        is_overdue = self._stepless > (_MOST_PASSES if window.updates else _MOST_PASSES_AT_FIRST)
        if is_now or is_overdue:
            self._check(window, abstains=self._weights.moved_on_purpose and not is_now)
        self._is_done = is_now

    def begin(self, window: Window) -> str:
        """For an exchange that may be the update too: what the ranks must agree on for that."""
        if self._rule.is_alone or self._is_ahead:
            return ""
        self._begun = self._fingerprints(window, abstains=False)
        return self._describe(self._begun)

    def end(self) -> None:
        self._begun, self._is_ahead, self.first_bytes = None, False, None

    def check_ahead(self, window: Window) -> None:
        """Makes this update's check now, before its exchange."""
        self.before_update(window)
        self._is_ahead = True

    def before_update(
        self, window: Window, is_agreed: bool = False, abstains: bool = False
    ) -> None:
        """All ranks call this. If any `abstains`, nothing is compared."""
        is_done, self._is_done, self._stepless = self._is_done, False, 0
        if is_agreed:
            self._pass(window)
        elif not (is_done or self._is_ahead or self._rule.is_alone):
            self._check(window, abstains)

    def within_update(self, window: Window) -> None:
        """After a further call of a closure. Under Adasum, ranks differ in how many they make."""
        self._stepless = 0
        if not window.rule.is_alone:
            self._statistics.merge(window.own_weight())

    def _fingerprints(self, window: Window, abstains: bool) -> _Fingerprints:
        self._prepare(window)
        self._is_whole = self._replica.turn < 0
        return _Fingerprints(
            self.number(),
            abstains,
            self._replica.fingerprint(),
            self.first_bytes,
            self._weights.moved_to,
            first_bytes_of(list(edited.values())) if (edited := _some_gradients(window)) else None,
            self._data.fingerprint,
        )

    def _describe(self, own: _Fingerprints) -> str:
        """Equal on all ranks only if there is no more to find out."""
        rank = f" of rank {self._ranks.own_rank}" if self._data.updates_left else ""
        return f", with the replica {tuple(own)}{rank}"

    def _check(self, window: Window, abstains: bool) -> None:
        own = self._begun or self._fingerprints(window, abstains)
        self._weights.forget()
        if self._ranks.are_alike(self._describe(own)):
            return None if abstains else self._pass(window)
        own = own._replace(data=own.data or self._ranks.own_rank)
        agreed = _Fingerprints(*self._ranks.agree(own, "fingerprints"))
        if not agreed.optimizer:
            return self._check_all_waiting()
        _waiting.pop(self, None)
        if self._data.is_same_data(bool(agreed.data)):
            same_data.warn(self._rule.process_set)
        if abstains or not agreed.abstains:
            return
        try:
            if not (agreed.first_bytes and agreed.moved_to):
                self.reset()
                agreed = agreed._replace(replica=self._agree())
            if agreed.replica:
                self._replica.advance()
            else:
                self._settle(window)
            if not agreed.moved_to:
                raise MismatchError(f"{MOVED_APART} {_NOT_APPLIED}")
            if not agreed.gradients:
                self._compare_gradients(window)
        except MismatchError:
            window.drop_gradients()
            raise
        self._merge(window)

    def _pass(self, window: Window) -> None:
        _waiting.pop(self, None)
        self._replica.advance()
        self._merge(window)

    def _merge(self, window: Window) -> None:
        self._weights.forget()
        self._statistics.merge(window.own_weight())
        if self._is_whole:
            self._statistics.note_agreement(self.parts.slots.values())

    def _settle(self, window: Window) -> None:
        """Raises unless what differs is rounding or running statistics."""
        if self.parts.forget_dropped_modules():
            self.reset()
        while differences := self._replica.find():
            keys = [cast(Any, each.key)[0] for each in differences]
            slots = [self.parts.slots[key] for key in keys if key in self.parts.slots]
            if not self._statistics.adopt(slots, is_idle=not window.own_weight()):
                causes = _CAUSES_FOR_SETTINGS if keys[0][0] in _SETTINGS else _CAUSES_FOR_TENSORS
                raise mismatch(differences, causes, _REMEDY)
            if self._agree():
                return self._replica.advance()

    def _compare_gradients(self, window: Window) -> None:
        arrays = {name: self._tensors.as_array(g) for name, g in _some_gradients(window).items()}
        leaves: dict[Hashable, Leaf] = {
            name: Leaf(f"the gradient of {name!r}", array)
            for name, array in arrays.items()
            if array
        }
        if differences := compare(self._ranks, leaves, self._replica.repairs):
            raise mismatch(differences, _CAUSES_FOR_GRADIENTS, _REMEDY)

    def _check_all_waiting(self) -> None:
        """Ranks step their optimizers in different orders, so now is the time to compare them."""
        own = {each.number(): each for each in _waiting if each._rule.group is self._rule.group}
        by_rank = self._ranks.gather_objects(set(own), "the optimizers that wait for step()")
        for number in sorted(set.intersection(*by_rank.values())):
            check = own[number]
            check._check(cast(Window, _waiting[check]()), abstains=False)
            check._is_done = check is not self

    def _agree(self) -> bool:
        return self._ranks.agree([self._replica.fingerprint()], "once more")[0]

    def _prepare(self, window: Window) -> None:
        """Follows what has changed since the last check."""
        self.take_observed()
        groups = len(cast(Any, self._optimizer()).param_groups)
        if (group := self._rule.group) is not self._group:
            self._restart()
        elif (
            window.parameters.held is not self._held
            or groups != self._groups
            or (
                (self._replica.is_small or not self._replica.turn)
                and self.parts.outline.has_changed()
            )
        ):
            self.reset()
        elif self._replica.turn == 1:  # the parts have just been listed
            self._statistics.follow(self.parts.slots)
        self._group, self._held, self._groups = group, window.parameters.held, groups

    def _restart(self) -> None:
        self._statistics.forget()
        self._weights.forget()
        self._is_done, self._stepless = False, 0
        self.reset()

    def _observe(self) -> None:
        if self._needs_model:
            self._observer, self._needs_model = Observer(self._statistics.note_module), False

    def take_observed(self) -> None:
        if self._observer is None:
            return
        if (roots := self._observer.new_roots(compute_params_of(self._optimizer()))) is not None:
            self.parts.observed = roots
            self.reset()
        if self._observer.has_stopped:
            self._observer = None


# Those whose gradients are exchanged, and whose update has not been checked.
_waiting: weakref.WeakKeyDictionary[ReplicaCheck, weakref.ref[Window]] = weakref.WeakKeyDictionary()


def _some_gradients(window: Window) -> dict[str, Tensor]:
    if window.state is not State.REDUCED or window.rule.is_local or not window.may_read():
        return {}
    params, labels = window.parameters.exchanged, window.parameters.labels
    count = len(params)
    positions = range(count) if count < 4 else (count - 1, count - 2, count // 2, 0)
    return {labels[i]: each for i in positions if (each := params[i].grad) is not None}
