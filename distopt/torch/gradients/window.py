"""The backward passes between two updates of one optimizer, and the state of its gradients."""

from __future__ import annotations

import enum
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.torch.gradients.exchange import Exchange, Route, Rule
from distopt.torch.gradients.passes import Hooks
from distopt.torch.gradients.snapshot import Contents, Gradients, Identities, first_nonzero
from distopt.torch.gradients.weights import Weighting


class State(enum.Enum):
    """What the gradients hold."""

    FRESH = enum.auto()  # no pass since the window began; the script may assign gradients itself
    LOCAL = enum.auto()  # passes that the other ranks have not seen
    REDUCED = enum.auto()  # the same on every rank


_WATCHED_UPDATES = 10
_gradient_of = operator.attrgetter("grad")

MIXED = (
    "The gradients mix passes of optimizer.backward() with those of loss.backward() or of another "
    "optimizer's backward(), which are weighted differently. Use one of them for all passes of an "
    "update, on every rank, and call zero_grad() after a pass that is not meant for this optimizer."
)
_CUT_SHORT = (
    "A backward pass or step failed halfway, so the gradients are incomplete. Call zero_grad(), "
    "and repeat or skip the passes of this update."
)


class Window:
    def __init__(
        self, rule: Rule, passes_per_step: int, on_pass_end: Callable[[list[Any]], None]
    ) -> None:
        self.rule = rule
        self.passes_per_step = passes_per_step
        self.counts_passes = True
        self.settings = ""  # whatever else ranks must agree on
        self.params: list[Tensor] = []
        self.labels: list[str] = []
        self.state = State.FRESH
        self.passes = 0
        self.updates = 0
        self.exchanges = 0
        self.has_plain_passes = False
        self.weighting: Weighting | None = None
        # Passes count towards the total even if they miss this optimizer's parameters.
        self.weight_by_source: defaultdict[int, float] = defaultdict(float)
        self.total_weight: float | None = None  # over all ranks, after a weighted exchange
        self.keeps_scale = False  # the next exchange is to leave the loss scale in
        self.kept_scale = 1.0
        self.fault: str | None = None  # why the gradients are unusable until they are cleared

        self.waits_for_step = False  # as a sharded optimizer does
        self.route: Route | None = None
        self.took_route = False

        self._restore_parts: Callable[[], None] | None = None
        self._on_pass_end = on_pass_end
        self._hooks = Hooks(self, on_pass_end, [])
        self._smallest_first: list[int] = []
        self._snapshot: Identities | None = None
        self.weights_compared = False
        self._holds_reduced = False  # some of what the gradients hold has been exchanged
        self._would_count_twice = False
        self._others_have_stepped = False

    def set_params(self, params: list[Tensor], labels: list[str]) -> None:
        if self._snapshot:
            former = {id(param): position for position, param in enumerate(self.params)}
            self._snapshot.rearrange([former.get(id(param)) for param in params])
        self.params, self.labels = params, labels
        sizes = [0 if torch.nn.parameter.is_lazy(param) else param.numel() for param in params]
        self._smallest_first = sorted(range(len(params)), key=sizes.__getitem__)
        self.weights_compared = False
        self._hooks.remove()
        self._hooks = Hooks(self, self._on_pass_end, params)
        # A single averaged pass is exchanged whatever came before it, and needs no look back.
        if self.passes_per_step > 1 or not self.rule.can_repeat or self.weighting:
            self.announce_passes()

    def announce_passes(self) -> None:
        self._hooks.announce_passes()

    def gradients(self) -> list[Tensor | None]:
        return list(map(_gradient_of, self.params))

    def before_pass(self) -> None:
        self._look_back(self.gradients())

    def on_first_gradient(self) -> None:
        if self.waits_for_step and self.state is State.LOCAL and self._snapshot:
            self._check_unannounced_pass()
        self.state, self._snapshot, self.has_plain_passes = State.LOCAL, None, True
        self._would_count_twice |= self._holds_reduced and not self.rule.can_repeat
        if self.weighting:
            self.fault = MIXED

    def end_pass(self) -> bool:
        """Returns whether the exchange is due."""
        self.passes += self.counts_passes
        is_last = self.counts_passes and self.passes >= self.passes_per_step
        is_last &= not self.waits_for_step
        if is_last and not (self._would_count_twice or self.weighting or self.fault):
            return True
        self._snapshot = self._contents()
        return False

    def conflict_with(self, weighting: Weighting) -> str | None:
        """Why a weighted pass cannot be added to the gradients."""
        if self.has_plain_passes or (self.weighting or weighting).source != weighting.source:
            return MIXED
        if self.state is State.REDUCED:
            return (
                "backward() was called after synchronize() had averaged this update's gradients. "
                "Call step() or zero_grad() first."
            )
        return self.fault

    def refuse_extra_pass(self) -> str | None:
        if not self.counts_passes or self.passes < self.passes_per_step:
            return None
        return (
            f"This is backward pass {self.passes + 1} since the last step() or zero_grad(), but "
            f"backward_passes_per_step is {self.passes_per_step}. Call step(), or raise that limit."
        )

    def adopt(self, weighting: Weighting) -> None:
        """Brings the gradients into the form that weighted passes add to."""
        self.fault = self.conflict_with(weighting)
        gradients = self.gradients()
        if self.weighting is None:
            # What an earlier update has left is no part of this one's mean.
            if not self.fault and first_nonzero(gradients, self._smallest_first) is not None:
                for param in self.params:
                    param.grad = None
        elif (factor := weighting.multiplier / self.weighting.multiplier) != 1:
            for param, gradient in zip(self.params, gradients, strict=True):
                with torch.enable_grad():
                    param.grad = None if gradient is None else gradient * factor
        self.weighting, self.state, self._snapshot = weighting, State.LOCAL, None

    def fail_pass(self) -> None:
        self.fault = _CUT_SHORT
        self._snapshot = self._contents()

    def notice_clearing(self) -> None:
        if self._snapshot is not None and self._were_cleared(self.gradients()):
            self.clear()

    def prepare_exchange(self, name: str, in_step: bool, required: bool) -> Exchange | None:
        """What is left to send. None if that is nothing, unless the others have `required` it."""
        gradients = self.gradients()
        self._look_back(gradients)
        if self.fault:
            raise DistoptError(self.fault)
        if self._would_count_twice or self._is_stale(gradients, required):
            raise DistoptError(
                f"With op={self.rule.op.name}, gradients that were already reduced would count "
                f"once per rank, and backward_passes_per_step is {self.passes_per_step}. Clear the "
                "gradients after each step, and set backward_passes_per_step to the number of "
                "backward calls between steps, or use op=Average."
            )
        purpose = f"update {self.updates + 1} of {name}, which has {len(self.params)} parameters"
        purpose += self.settings
        if self.state is State.REDUCED and not required:
            # The script has assigned gradients, or added parameters, since the exchange.
            assert self._snapshot
            find = self._snapshot.replaced if self.rule.can_repeat else self._snapshot.added
            if not (late := set(find(gradients))):
                return None
            gradients = [g if position in late else None for position, g in enumerate(gradients)]
            purpose += ", for gradients that were assigned after backward()"
        weighting = self.weighting if self.state is State.LOCAL else None
        weight = self.weight_by_source[weighting.source] if weighting else 1
        tally = (weight, in_step, not self.weights_compared, 0)
        multiplier = weighting.multiplier / self._scale_to_keep() if weighting else None
        return Exchange(self.rule, self.params, self.labels, gradients, purpose, tally, multiplier)

    def finish_exchange(self, exchange: Exchange, in_step: bool) -> None:
        weight, ranks_in_step, ranks_with_new_weights, _ = exchange.tally
        if exchange.multiplier is not None:
            self.total_weight, self.kept_scale = weight, self._scale_to_keep()
        if exchange.route:
            self.took_route, self._snapshot = True, None
            self._holds_reduced |= exchange.route.overwrites
        else:
            self._note_reduced(bool(ranks_in_step) and not in_step)
        if ranks_with_new_weights:
            self.weights_compared = True
            exchange.warn_if_weights_differ()

    def leave_parts(self, restore: Callable[[], None], is_over: bool) -> None:
        """Only this rank's parts of the gradients are reduced. If they are kept, `restore` runs."""
        self._restore_parts = restore
        self.announce_passes()
        if not is_over:
            self.fail_pass()

    def _note_reduced(self, others_have_stepped: bool) -> None:
        self.state, self._holds_reduced = State.REDUCED, True
        self.exchanges += 1
        self._others_have_stepped = others_have_stepped
        self._snapshot = self._contents() if others_have_stepped else Identities(self.gradients())

    def end_update(self) -> None:
        self.updates += 1
        self._begin()
        can_forget = self.rule.can_repeat
        self._snapshot = None if can_forget else self._contents()

    def clear(self) -> None:
        self._begin()
        self._snapshot = self._restore_parts = None
        self._holds_reduced = self._would_count_twice = False

    def _contents(self) -> Contents:
        """A script that edits gradients nearly always does so from its first updates on."""
        return Contents(self.gradients(), self._smallest_first, self.updates < _WATCHED_UPDATES)

    def _scale_to_keep(self) -> float:
        return (self.weighting.scale or 1.0) if self.weighting and self.keeps_scale else 1.0

    def _begin(self) -> None:
        self.state, self.passes = State.FRESH, 0
        self.has_plain_passes = self._others_have_stepped = False
        self.weighting = self.total_weight = self.fault = None
        self.weight_by_source.clear()

    def _look_back(self, gradients: Gradients) -> None:
        """Acts on what the script has done to the gradients since the last pass or exchange."""
        if self._restore_parts and not self.fault:
            self._restore_parts()
            self._restore_parts = None
        if self._snapshot is None:
            return
        if self._were_cleared(gradients):
            self.clear()
        elif isinstance(self._snapshot, Contents) and self.state is not State.FRESH:
            edited = self._snapshot.edited(gradients)
            if self.weighting and self.state is State.LOCAL:
                edited += self._snapshot.added(gradients)
            if edited:
                raise DistoptError(self._explain_edit(self.labels[edited[0]]))

    def _check_unannounced_pass(self) -> None:
        """One gradient of a further pass has arrived. Any other change is the script's."""
        self.announce_passes()
        if isinstance(self._snapshot, Contents):
            gradients = self.gradients()
            edited = self._snapshot.edited(gradients)
            # Slices of one tensor, as torch.cat gives, have one version counter.
            tensors = (gradients[i] for i in edited if first_nonzero(gradients, [i]) is not None)
            if len({_memory_of(tensor) for tensor in tensors if tensor is not None}) > 1:
                self.fault = self._explain_edit(self.labels[edited[0]])

    def _were_cleared(self, gradients: Gradients) -> bool:
        if first_nonzero(gradients, self._smallest_first) is not None:
            return False
        before = self._snapshot
        if isinstance(before, Contents) and before.was_all_zero() and self.state is State.LOCAL:
            # A pass can give zeros, as when every token is masked, and still counts.
            return bool(before.edited(gradients)) or before.dropped(gradients)
        return not self._others_have_stepped and self.total_weight != 0

    def _is_stale(self, gradients: Gradients, required: bool) -> bool:
        """Whether reduced gradients are about to be sent as if they were this rank's own."""
        if self.rule.can_repeat or self.state is State.LOCAL:
            return False
        if self.state is State.REDUCED:
            return required
        return isinstance(self._snapshot, Contents) and bool(self._snapshot.untouched(gradients))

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
