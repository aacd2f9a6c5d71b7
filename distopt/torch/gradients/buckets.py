"""The buckets in which an optimizer's gradients travel during backward."""

import operator
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distopt.torch.gradients.snapshot import is_ordinary
from distopt.torch.memory import axis_order, gradient_dtype
from distopt.training.buckets import Candidate

_form_of = operator.attrgetter("layout", "requires_grad", "dtype", "device", "shape")


@dataclass(frozen=True)
class Grouping:
    """What the user says of the buckets."""

    count: int = 0
    lists: list[list[Tensor]] | None = None


class Bucket:
    """Room for a copy of some gradients of one dtype and device."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        sizes = [param.numel() for param in params]
        dtype, device = gradient_dtype(params[0]), params[0].device
        with torch.inference_mode(False):
            self.memory = torch.empty(sum(sizes), dtype=dtype, device=device)
            parts = zip(self.memory.split(sizes), params, strict=True)
            self.places = [part.view(param.shape) for part, param in parts]
        self._forms = list(map(_form_of, self.places))

    def fitting(self, gradients: list[Any]) -> list[Tensor | None]:
        """None for each that cannot be copied to its place, and be overwritten with the result.

        It looks at a list at a time if it can: on a GPU, a loop in Python outlasts the pass.
        """
        if (
            set(map(type, gradients)) == {Tensor}
            and list(map(_form_of, gradients)) == self._forms
            and all(map(Tensor.is_contiguous, gradients))
        ):
            return gradients
        return [
            each
            if is_ordinary(each) and _form_of(each) == form and axis_order(each) is not None
            else None
            for each, form in zip(gradients, self._forms, strict=True)
        ]


def candidates_of(
    params: list[Tensor], lateness: Mapping[int, float], unfit: Collection[int], grouping: Grouping
) -> list[Candidate]:
    """`lateness` and `unfit` know a parameter by its `id`."""
    groups = {id(p): number for number, each in enumerate(grouping.lists or ()) for p in each}
    devices: dict[torch.device, int] = {}  # ranks number their GPUs differently
    candidates = []
    for param in params:
        key, device = id(param), devices.setdefault(param.device, len(devices))
        kind = zlib.crc32(f"{gradient_dtype(param)} {param.device.type} {device}".encode())
        nbytes = 0 if torch.nn.parameter.is_lazy(param) or param.is_sparse else param.nbytes
        candidates.append(
            Candidate(None if key in unfit else kind, nbytes, lateness.get(key), groups.get(key))
        )
    return candidates
