"""Variables of Keras or TensorFlow in an elastic state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distopt.elastic.parts import Part
from distopt.traced.naming import label_of


class Variables(Part):
    """They are told apart by position, since their names depend on what was built before."""

    def __init__(self, variables: Sequence[Any]) -> None:
        super().__init__(variables)
        self._variables = variables

    def read(self) -> Any:
        numbered = enumerate(self._variables)
        return {f"{i:05} {label_of(v)}": np.asarray(self._array_of(v)) for i, v in numbered}

    def write(self, tree: Any) -> None:
        for variable, array in zip(self._variables, tree.values(), strict=True):
            variable.assign(array)

    def outline(self) -> dict[str, str]:
        forms = ((getattr(v.dtype, "name", v.dtype), tuple(v.shape)) for v in self._variables)
        return {f"/{i}": f"{dtype} {shape}" for i, (dtype, shape) in enumerate(forms)}

    def _array_of(self, variable: Any) -> Any:
        return variable.numpy()
