"""The third stage: the loss scale, what follows an overflow, and their place in `state_dict()`.

The exchange divides by the scale along with the weights, and all ranks then see the same gradients,
so they decide alike on an overflow without a message.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.torch.gradients.weighting import Weighting
from distopt.torch.gradients.window import Window
from distopt.training.loss_scale import ScalePolicy, check_scale

KEY = "distopt_loss_scale"
_FORMAT = 1
_OVERFLOW_IN_ANOTHER_UNIT = (
    "The gradients are infinite or NaN. In float16 the cause can be a weight far above earlier "
    "ones: wrap the optimizer with loss_scale='dynamic', which skips such an update. Otherwise, "
    "look for a NaN in the loss or the data. No parameter was changed."
)


@dataclass(frozen=True)
class Scaler:
    policy: ScalePolicy
    scale: float
    streak: int = 0

    def after_update(self, finite: bool) -> "Scaler":
        if not finite and self.policy.is_exhausted(self.scale, self.streak):
            raise DistoptError(f"{self.policy.explain_exhaustion()} No parameter was changed.")
        return Scaler(self.policy, *self.policy.advance(self.scale, self.streak, finite))


class Unscale:
    def __init__(self, policy: ScalePolicy) -> None:
        self.scaler = Scaler(policy, policy.initial)

    @property
    def scale(self) -> float | None:
        return self.scaler.scale if self.scaler.policy.skips_overflows else None

    def check_passes(self, window: Window) -> None:
        if window.has_plain_passes and self.scaler.policy.skips_overflows:
            raise DistoptError(
                "This optimizer has a loss_scale, which loss.backward() does not apply. Call "
                "optimizer.backward(loss) instead, and use no GradScaler."
            )

    def may_overflow(self, window: Window) -> bool:
        """A loss scale counts whatever the passes were, or plain ones would be refused too late."""
        return bool(self.scale) or window.is_scaled_up()

    def after_update(self) -> None:
        self.scaler = self.scaler.after_update(finite=True)

    def after_overflow(self, weighting: Weighting, source: "Unscale | None") -> None:
        """The scale of the passes' `source` falls once, however many optimizers they reached."""
        if not weighting.scale:
            raise DistoptError(_OVERFLOW_IN_ANOTHER_UNIT)
        if not (source and source.scaler.policy.is_dynamic):
            self.scaler = self.scaler.after_update(finite=False)
        elif source.scaler.scale >= weighting.scale:
            source.scaler = source.scaler.after_update(finite=False)

    def save(self, window: Window) -> dict[str, Any]:
        """With the unit that weights are counted in, on which overflows depend too."""
        policy, scale, streak = self.scaler.policy, self.scaler.scale, self.scaler.streak
        if not policy.skips_overflows:
            return {}
        state = {"scale": scale, "streak": streak, "unit": window.unit.agreed}
        return {KEY: {"format": _FORMAT, "dynamic": policy.is_dynamic, **state}}

    def prepare_load(self, state_dict: Mapping[str, Any], window: Window) -> Callable[[], None]:
        """Raises now, or returns what loads it. A fixed scale stays what the program asks for."""
        if KEY not in state_dict:
            return lambda: None
        saved = state_dict[KEY]
        try:
            if saved["format"] != _FORMAT:
                raise DistoptError(
                    f"The saved loss scale has format {saved['format']!r}, and this distopt reads "
                    f"format {_FORMAT}. Upgrade distopt. Nothing was loaded."
                )
            scale = check_scale("scale", saved["scale"])
            streak = check_integer("streak", saved["streak"], 0)
            unit = check_scale("unit", saved["unit"]) if saved["unit"] else 0.0
            continues = saved["dynamic"] and self.scaler.policy.is_dynamic
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"state_dict[{KEY!r}] is damaged ({error!r}). Delete that entry to start from the "
                "initial loss scale. Nothing was loaded."
            ) from None

        def load() -> None:
            window.unit.wanted = window.unit.agreed = unit
            if continues:
                self.scaler = replace(self.scaler, scale=scale, streak=streak)

        return load
