"""Where `horovod.keras` and `horovod.tensorflow.keras` differ from `distopt.keras`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from distopt.horovod.ops import takes_op, with_op_numbers
from distopt.horovod.signatures import keyword_only, without_broadcast

_OPTIMIZER_MAKERS = ("DistributedOptimizer", "PartialDistributedOptimizer", "load_model")
_COLLECTIVES = ("allreduce", "allgather", "broadcast", "reducescatter")


def adjusted(original: Any, name: str, module: str) -> Any:
    function = original
    if (module, name) == ("horovod.keras", "DistributedOptimizer"):
        function = keyword_only(
            function, "backward_passes_per_step", "average_aggregated_gradients"
        )
    if name in _OPTIMIZER_MAKERS:
        return with_op_numbers(without_broadcast(function))
    if name in _COLLECTIVES:
        function = _on_tensors(function)
    return with_op_numbers(function) if takes_op(function) else function


def _on_tensors(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Horovod's scripts call `.numpy()` on the result, or mix it with float32 tensors."""

    @functools.wraps(collective)
    def wrapper(value: Any, *args: Any, **kwargs: Any) -> Any:
        tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
        if tf is None or (keras and keras.backend.backend() != "tensorflow"):
            return collective(value, *args, **kwargs)
        return tf.convert_to_tensor(collective(tf.convert_to_tensor(value), *args, **kwargs))

    return wrapper
