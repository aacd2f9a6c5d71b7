"""Keeps a `GradScaler` right when the step that it has called raises `MismatchError`.

It has unscaled that step's gradients, and would take the next ones as unscaled already.
"""

import traceback
from collections.abc import Iterable

from torch.amp.grad_scaler import GradScaler, OptState

from distopt.base.errors import DistoptError


class GradScalerGuard:
    def __init__(self) -> None:
        self.is_about_to_step = False  # a scaler has asked what the optimizer supports
        self.has_seen_one = self._is_stepping = self._is_stale = False

    def restart(self) -> None:
        self.is_about_to_step = self._is_stepping = self._is_stale = False

    def before_step(self) -> bool:
        """Returns whether a scaler has called it."""
        # Others ask too, such as Lightning before it clips.
        callers = traceback.walk_stack(None) if self.is_about_to_step else ()
        self._is_stepping = any(frame.f_code is GradScaler.step.__code__ for frame, _ in callers)
        self.is_about_to_step = False
        self.has_seen_one |= self._is_stepping
        if self._is_stale:
            raise DistoptError(
                "A step of this optimizer failed inside GradScaler.step(), so that scaler may not "
                "have unscaled these gradients. No parameter was changed. To go on after such an "
                "error, first call optimizer.attach(scaler)."
            )
        return self._is_stepping

    def after_mismatch(self, attached: Iterable[object]) -> None:
        self._is_stale = self._is_stepping
        self.rewind(attached)

    def rewind(self, attached: Iterable[object]) -> None:
        for scaler in attached if self._is_stale else ():
            if isinstance(scaler, GradScaler) and scaler.is_enabled():
                self._is_stale = False
                for state in scaler._per_optimizer_states.values():
                    state["stage"] = OptState.READY
