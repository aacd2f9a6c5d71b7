"""An optimizer's loss scale, and its place in `state_dict()`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from distopt.checks import check_integer
from distopt.errors import DistoptError
from distopt.loss_scale import ScalePolicy, check_scale

KEY = "distopt_loss_scale"
_FORMAT = 1


@dataclass(frozen=True)
class Scaler:
    policy: ScalePolicy
    scale: float
    streak: int = 0

    def after_update(self, finite: bool) -> "Scaler":
        if not finite and self.policy.is_exhausted(self.scale, self.streak):
            raise DistoptError(f"{self.policy.explain_exhaustion()} No parameter was changed.")
        return Scaler(self.policy, *self.policy.advance(self.scale, self.streak, finite))

    def save(self, unit: float) -> dict[str, Any]:
        """`unit` is the one that weights are counted in, on which overflows depend too."""
        if not self.policy.skips_overflows:
            return {}
        state = {"scale": self.scale, "streak": self.streak, "unit": unit}
        return {KEY: {"format": _FORMAT, "dynamic": self.policy.is_dynamic, **state}}

    def load(self, state_dict: Mapping[str, Any], unit: float) -> tuple["Scaler", float]:
        """The scaler and unit to go on with. A fixed scale stays what the program asks for."""
        if KEY not in state_dict:
            return self, unit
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
            continues = saved["dynamic"] and self.policy.is_dynamic
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"state_dict[{KEY!r}] is damaged ({error!r}). Delete that entry to start from the "
                "initial loss scale. Nothing was loaded."
            ) from None
        return replace(self, scale=scale, streak=streak) if continues else self, unit
