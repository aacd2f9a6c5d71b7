"""How sparse gradients travel, so that an optimizer gets what it would get in one process.

That is every row which any rank has used, even if its values are zero, since some optimizers move
just the rows that they are given.
"""

import numpy as np

from distopt.training.active import ActiveRanks, Table


def union_of_rows(ranks: ActiveRanks, indices: list[Table], context: str) -> list[Table]:
    """For each gradient, the rows that any rank has, in ascending order.

    A dense block of those rows can then go through the same allreduce as the other gradients.
    """
    return [np.unique(np.concatenate(by_rank)) for by_rank in ranks.gather(indices, context)]
