"""The backward passes between two updates of one optimizer, and the state of its gradients."""

from __future__ import annotations

import enum
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distopt.collectives.arguments import Average
from distopt.errors import DistoptError
from distopt.torch.gradients.exchange import Exchange, News, Route
from distopt.torch.gradients.passes import Hooks
from distopt.torch.gradients.rule import Rule, Terms
from distopt.torch.gradients.snapshot import (
    Contents,
    Gradients,
    Identities,
    first_nonzero,
    is_on_host,
)
from distopt.torch.gradients.weights import Source, Weighting


class State(enum.Enum):
    """What the gradients hold."""

    FRESH = enum.auto()  # no pass since the window began; the script may assign gradients itself
    LOCAL = enum.auto()  # passes that the other ranks have not seen
    REDUCED = enum.auto()  # the same on every rank


_WATCHED_UPDATES = 10
_WATCHED_ON_DEVICE = 2  # where reading a value makes the host wait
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
        self.local_params: list[Tensor] = []  # whose gradients stay on this rank
        self.state = State.FRESH
        self.passes = 0
        self.updates = 0
        self.exchanges = 0
        self.has_plain_passes = False
        self.weighting: Weighting | None = None
        # Passes count towards the total even if they miss this optimizer's parameters.
        self.weight_by_source: defaultdict[Source, float] = defaultdict(float)
        self.total_weight: float | None = None  # over all ranks, after a weighted exchange
        self.keeps_scale = False  # the next exchange is to leave the loss scale in
        self.kept_scale = 1.0
        self.fault: str | None = None  # why the gradients are unusable until they are cleared

        self.waits_for_step = False  # as a sharded optimizer does
        self.route: Route | None = None
        self.took_route = False
        self.rider = ""  # what else the next exchange is to agree on, if it can
        self.rider_has_arrived = False

        self._restore_parts: Callable[[], None] | None = None
        self._on_pass_end = on_pass_end
        self._hooks = Hooks(self, on_pass_end, [])
        self._smallest_first: list[int] = []
        self._snapshot: Identities | None = None
        self._local_divisor: float | None = None  # that the local gradients are divided by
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
        self._hooks.remove()
        self._hooks = Hooks(self, self._on_pass_end, [*params, *self.local_params])
        self.set_passes_per_step(self.passes_per_step)

    def set_passes_per_step(self, passes: int) -> None:
        self.passes_per_step = passes
        # A single averaged pass is exchanged whatever came before it, and needs no look back.
        if passes > 1 or not self.rule.can_repeat or self.weighting or self.local_params:
            self.announce_passes()

    def announce_passes(self) -> None:
        self._hooks.announce_passes()

    def gradients(self) -> list[Tensor | None]:
        return list(map(_gradient_of, self.params))

    def own_weight(self) -> float:
        """How much this rank's passes count."""
        weighting = self.weighting
        return self.weight_by_source[weighting.source] if weighting else self.has_plain_passes

    def before_pass(self) -> None:
        self._look_back(self.gradients())
        if self._local_divisor:  # the next exchange divides the sum
            self._scale_local(self._local_divisor)
            self._local_divisor = None

    def on_first_gradient(self) -> None:
        if self.waits_for_step and self.state is State.LOCAL and self._snapshot:
            self._check_unannounced_pass()
        self.state, self._snapshot, self.has_plain_passes = State.LOCAL, None, True
        self._would_count_twice |= self._holds_reduced and not self.rule.can_repeat
        if self.weighting:
            self.fault = MIXED

    def on_gradient(self, param: Tensor, is_final: bool) -> None:
        pass

    def is_in_last_pass(self) -> bool:
        is_last = self.counts_passes and self.passes + 1 >= self.passes_per_step
        return is_last and not self.waits_for_step

    def end_pass(self) -> bool:
        """Returns whether the exchange is due."""
        is_last = self.is_in_last_pass()
        self.passes += self.counts_passes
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
                for param in (*self.params, *self.local_params):
                    param.grad = None
        elif (factor := weighting.multiplier / self.weighting.multiplier) != 1:
            for param, gradient in zip(self.params, gradients, strict=True):
                with torch.enable_grad():
                    param.grad = None if gradient is None else gradient * factor
            self._scale_local(factor)
        self.weighting, self.state, self._snapshot = weighting, State.LOCAL, None

    def fail_pass(self) -> None:
        self.fault = _CUT_SHORT
        self._snapshot = self._contents()

    def notice_clearing(self) -> None:
        if self._snapshot is None or self._is_taken_as_unchanged(gradients := self.gradients()):
            return
        if self._were_cleared(gradients):
            self.clear()

    def prepare_exchange(self, name: str, in_step: bool, required: bool) -> Exchange | None:
        """What is left to send. None if that is nothing, unless the others have `required` it."""
        gradients = self.gradients()
        self._look_back(gradients, is_due=True)
        if self.fault:
            raise DistoptError(self.fault)
        if self._would_count_twice or self._is_stale(gradients, required):
            raise DistoptError(
                f"With op={self.rule.op.name}, gradients that were already reduced would count "
                f"once per rank, and backward_passes_per_step is {self.passes_per_step}. Clear the "
                "gradients after each step, and set backward_passes_per_step to the number of "
                "backward calls between steps, or use op=Average."
            )
        purpose = self.purpose(name)
        if self.state is State.REDUCED and not required:
            # The script has assigned gradients, or added parameters, since the exchange.
            assert self._snapshot
            find = self._snapshot.replaced if self.rule.can_repeat else self._snapshot.added
            if not (late := set(find(gradients))):
                return None
            gradients = [g if position in late else None for position, g in enumerate(gradients)]
            purpose += ", for gradients that were assigned after backward()"
        terms = self.terms(self.keeps_scale) if self.state is State.LOCAL else Terms()
        news = News(in_step, not in_step)
        return Exchange(self.rule, self.params, self.labels, gradients, purpose, terms, news)

    def purpose(self, name: str) -> str:
        update = f"update {self.updates + 1} of {name}"
        return f"{update}, which has {len(self.params)} parameters{self.settings}"

    def terms(self, keeps_scale: bool, weight_to_come: float = 0.0) -> Terms:
        if (weighting := self.weighting) is None:
            return Terms()
        weight = self.weight_by_source[weighting.source] + weight_to_come
        return Terms(weight, weighting.multiplier / self._scale_to_keep(keeps_scale))

    def finish_exchange(self, exchange: Exchange, in_step: bool) -> None:
        if exchange.terms.multiplier is not None:
            self.total_weight = exchange.total_weight
            self.kept_scale = self._scale_to_keep(self.keeps_scale)
        if exchange.route:
            self.took_route, self._snapshot = True, None
            self._holds_reduced |= exchange.route.overwrites
        else:
            self._note_reduced(exchange, bool(exchange.news.in_step) and not in_step)
        if self.local_params and self._local_divisor is None and self.rule.op is Average:
            # As in the mean of the ranks' losses, of which the others do not depend on them.
            self._local_divisor = exchange.total_weight * (exchange.terms.multiplier or 1) or 1
            self._scale_local(1 / self._local_divisor)

    def _scale_local(self, factor: float) -> None:
        for param in self.local_params:
            if param.grad is not None:
                with torch.enable_grad():
                    param.grad = param.grad * factor

    def leave_parts(self, restore: Callable[[], None], is_over: bool) -> None:
        """Only this rank's parts of the gradients are reduced. If they are kept, `restore` runs."""
        self._restore_parts = restore
        self.announce_passes()
        if not is_over:
            self.fail_pass()

    def _note_reduced(self, exchange: Exchange, others_have_stepped: bool) -> None:
        is_known = exchange.was_direct and self.state is not State.REDUCED
        self.state, self._holds_reduced = State.REDUCED, True
        self.exchanges += 1
        self._others_have_stepped = others_have_stepped
        if others_have_stepped:
            self._snapshot = self._contents()
        else:
            self._snapshot = Identities(exchange.gradients if is_known else self.gradients())

    def end_update(self) -> None:
        self.updates += 1
        self._begin()
        can_forget = self.rule.can_repeat
        self._snapshot = None if can_forget else self._contents()

    def clear(self) -> None:
        self._begin()
        self._snapshot = self._restore_parts = self._local_divisor = None
        self._holds_reduced = self._would_count_twice = False

    def _contents(self) -> Contents:
        """A script that edits gradients nearly always does so from its first updates on."""
        thorough = self.updates < _WATCHED_UPDATES
        return Contents(self.gradients(), self._smallest_first, thorough, self.may_read())

    def may_read(self) -> bool:
        return self.updates < _WATCHED_ON_DEVICE or all(map(is_on_host, self.params[:1]))

    def _is_taken_as_unchanged(self, gradients: Gradients, is_due: bool = False) -> bool:
        """On a device, values are read only where they matter and something speaks of a change."""
        if self._snapshot is None or self.may_read() or self.state is State.FRESH:
            return False
        if not isinstance(self._snapshot, Contents):
            # Reduced gradients are the same on all ranks, cleared in place or not.
            return is_due and self._snapshot.look_alike(gradients)
        is_short_window = is_due and self.has_plain_passes and self.state is State.LOCAL
        if is_short_window and not self.waits_for_step:
            return False  # in which a GradScaler may have unscaled
        return self._snapshot.look_alike(gradients)

    def _scale_to_keep(self, keeps_scale: bool) -> float:
        return (self.weighting.scale or 1.0) if self.weighting and keeps_scale else 1.0

    def _begin(self) -> None:
        self.state, self.passes = State.FRESH, 0
        self.has_plain_passes = self._others_have_stepped = False
        self.weighting = self.total_weight = self.fault = None
        self.weight_by_source.clear()

    def _look_back(self, gradients: Gradients, is_due: bool = False) -> None:
        """Acts on what the script has done to the gradients since the last pass or exchange."""
        if self._restore_parts and not self.fault:
            self._restore_parts()
            self._restore_parts = None
        if self._snapshot is None or self._is_taken_as_unchanged(gradients, is_due):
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
        if isinstance(before, Contents) and self.state is State.LOCAL and before.was_all_zero():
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
