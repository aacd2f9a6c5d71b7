"""The update on the CPU, by the core's vector kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt import _core
from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import AdamMathType, Settings
from distopt.torch.memory import export

_MATH = {
    AdamMathType.ApexAdam: _core.AdamMath.ApexAdam,
    AdamMathType.ApexAdamW: _core.AdamMath.ApexAdamW,
    AdamMathType.PyTorchAdam: _core.AdamMath.TorchAdam,
}


def core_settings(settings: Settings, scale: float) -> _core.AdamSettings:
    fields = settings._asdict()
    return _core.AdamSettings(math=_MATH[fields.pop("mode")], gradient_scale=scale, **fields)


def update(rows: Sequence[Row], scale: float | Tensor) -> None:
    """The core checks every tensor before it writes any."""
    settings, *columns = zip(*rows, strict=True)
    factor = float(scale)
    converted = {each: core_settings(each, factor) for each in set(settings)}
    masters, gradients, exp_avgs, exp_avg_sqs, copies, averages = map(export, columns)
    _core.adam_update(
        masters,
        gradients,
        exp_avgs,
        exp_avg_sqs,
        [converted[each] for each in settings],
        copies=copies,
        averages=averages,
        threads=torch.get_num_threads(),
    )
