"""Which gradients exist, and which are sparse, where the ranks differ in that.

The answer is what one process would have had for the whole batch: a gradient exists if it does on
any rank, and is sparse if it is so wherever it exists. A rank that lacks it sends zeros.
"""

from collections.abc import Sequence

import numpy as np

from distopt.collectives.arguments import Max
from distopt.training.active import ActiveRanks

ABSENT, SPARSE, DENSE = range(3)  # the highest on any rank counts

_UNSTATED = np.iinfo(np.int64).min


def agree_on_forms(
    ranks: ActiveRanks, forms: Sequence[int], context: str, details: Sequence[int | None] = ()
) -> tuple[list[int], list[int | None]]:
    """Returns the form that each gradient has on all ranks, and the `details` that they share.

    A detail is a number that travels in the same round. It comes back as None unless it is the same
    on all ranks that do not pass None.
    """
    table = list(forms)
    for detail in details:
        table += (_UNSTATED, _UNSTATED) if detail is None else (detail, -detail)
    highest = ranks.reduce(np.array(table, np.int64), Max, context).tolist()
    bounds = zip(highest[len(forms) :: 2], highest[len(forms) + 1 :: 2], strict=True)
    return highest[: len(forms)], [most if most == -least else None for most, least in bounds]
