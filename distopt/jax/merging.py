"""Makes the ranks' trees equal after the steps of a lossy method."""

import jax
import jax.numpy as jnp
import numpy as np

from distopt.jax import collectives, trees, windows
from distopt.jax.primitive import Array
from distopt.jax.trees import Tree
from distopt.jax.windows import wide
from distopt.traced import graph_calls
from distopt.training import memory, merging
from distopt.training.diloco import UPDATES
from distopt.world.process_sets import ProcessSet, global_process_set


def merge(tree: Tree, process_set: ProcessSet = global_process_set) -> Tree:
    """Makes the ranks equal, where a lossy method lets them differ. All call it, outside `jit`.

    Afterwards any one rank's results stand for all, so call it before you evaluate or save. Ranks
    take the mean of their residuals and, with `local_steps`, of the arrays outside the optimizer's
    state, and the rest of that state from the first rank. Flax NNX's objects change in place.

    >>> params, opt_state = merge((params, opt_state))
    """
    given = {path: each for path, each in trees.read(tree).items() if isinstance(each, jax.Array)}
    leaves = windows.shared(given)
    memories: dict[str, dict[str, str]] = {}  # by their state's path, the paths of their arrays
    for path in leaves:
        state, is_memory, within = f"/{path}".partition(f"/{memory.KEY}/")
        if is_memory:
            memories.setdefault(f"{state}/", {})[within.partition("/")[0]] = path
    if not memories or graph_calls.ranks_together(process_set) == 1:
        return tree

    merged: dict[str, Array] = {}
    weight = None
    for paths in memories.values():
        arrays = {name: np.array(leaves[path]) for name, path in paths.items()}
        own_weight = merging.merge_memory(arrays, process_set)
        weight = own_weight if UPDATES in arrays else weight
        merged |= {paths[name]: jnp.asarray(array) for name, array in arrays.items()}
    if weight is not None:
        rest = {path: leaf for path, leaf in leaves.items() if path not in merged}
        floats = {
            path: np.array(wide(leaf))
            for path, leaf in rest.items()
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            and not f"/{path}".startswith(tuple(memories))
        }
        merging.average(list(floats.values()), weight, process_set)
        merged |= {path: jnp.asarray(each, rest.pop(path).dtype) for path, each in floats.items()}
        rest = {path: leaf for path, leaf in rest.items() if not trees.is_key(leaf)}
        first = process_set.ranks[0]
        merged |= collectives.broadcast(rest, first, name="merge", process_set=process_set)
        for state in memories:  # an open window carries the loss scale that its worker had
            own = [path for path in given if f"/{path}".startswith(state)]
            [scale] = [path for path in own if f"/{path}/".startswith(f"{state}scale_value/")]
            for path in windows.field(own, "sums"):
                merged[path] = given[path] * (merged[scale] / given[scale])
    return trees.write(tree, merged)
