"""Groups tensors so that a GPU treats many in one launch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import Tensor

from distopt.torch.memory import is_on_host
from distopt.training.buckets import fill

_BATCH_BYTES = 32 << 20


def alike(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """A foreach operation takes its tensors one by one unless all have one device and dtype."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def batches(
    tensors: Sequence[Tensor], key: Callable[[Tensor], Hashable] = lambda _: None
) -> list[list[int]]:
    """Positions of tensors to copy into one, for what no foreach operation does.

    Those in a batch have one device, dtype and `key`. A large one is alone, as is each on the host.
    """
    kinds = (
        position if is_on_host(t) or t.nbytes >= _BATCH_BYTES else (t.device, t.dtype, key(t))
        for position, t in enumerate(tensors)
    )
    return fill(zip(kinds, (tensor.nbytes for tensor in tensors), strict=True), _BATCH_BYTES)
