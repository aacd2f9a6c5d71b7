"""Horovod's gradients of collectives, which are distopt's divided or multiplied by the ranks.

The inputs pass through an identity that scales their gradient. So the collectives are distopt's
own, and one program may use both kinds.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, Final

from distopt.collectives.arguments import Average, Sum, check_list, check_op
from distopt.world.process_sets import global_process_set, is_member

Scale = Callable[[Any], Any]
# Returns a tensor's values, through which its gradient is the scale of theirs.
Identity = Callable[[Any, Scale], Any]

# Horovod's gradient, from distopt's and the number of ranks.
RESCALED: Final = {
    "allgather": operator.truediv,
    "grouped_allgather": operator.truediv,
    "broadcast": operator.truediv,
    "reducescatter": operator.mul,
    "grouped_reducescatter": operator.mul,
}


def rescaled(collective: Callable[..., Any], name: str, identity: Identity) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if check_op(given.get("op")) not in (Average, Sum):  # Horovod has no such reducescatter
            return collective(**given)
        process_set = given.get("process_set", global_process_set)
        is_member(process_set)  # refuses a set that is not in use
        size = process_set.size()

        def scale(gradient: Any) -> Any:
            return RESCALED[name](gradient, size)

        if "tensor" in given:
            given["tensor"] = identity(given["tensor"], scale)
        else:
            given["tensors"] = [identity(each, scale) for each in check_list(given["tensors"])]
        return collective(**given)

    return wrapper
