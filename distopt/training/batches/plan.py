"""Divides a global batch into micro-batches."""

from dataclasses import dataclass

from distopt.base.checks import check_integer
from distopt.world.queries import size


@dataclass(frozen=True)
class BatchPlan:
    """What `plan_batches` returns."""

    global_batch: int
    max_micro_batch: int
    world_size: int

    def __post_init__(self) -> None:
        for name in ("global_batch", "max_micro_batch", "world_size"):
            object.__setattr__(self, name, check_integer(name, getattr(self, name), 1))

    @property
    def passes(self) -> int:
        """The backward passes per update. No rank makes more."""
        return -(-self.global_batch // (self.max_micro_batch * self.world_size))

    def sizes(self, rank: int) -> list[int]:
        """The sizes of that rank's micro-batches. None is zero, so there may be fewer."""
        return [part.stop - part.start for part in self.slices(rank)]

    def slices(self, rank: int) -> list[slice]:
        """Where that rank's micro-batches lie in the global batch."""
        rank = check_integer("rank", rank, 0, self.world_size - 1)
        # Micro-batches are dealt to the ranks in turn, which spreads the larger ones evenly.
        count = self.passes * self.world_size
        shares = (share(self.global_batch, count, i) for i in range(rank, count, self.world_size))
        return [slice(part.start, part.stop) for part in shares if part]


def plan_batches(
    global_batch: int, max_micro_batch: int, world_size: int | None = None
) -> BatchPlan:
    """Reaches `global_batch` exactly, in the fewest passes of at most `max_micro_batch` samples.

    Micro-batches differ by one sample at most, and so do the ranks' totals. `world_size` is the
    job's unless given.

    >>> plan = plan_batches(101, 32, world_size=2)
    >>> plan.passes, plan.sizes(0), plan.sizes(1)
    (2, [26, 25], [25, 25])
    """
    plan = BatchPlan(global_batch, max_micro_batch, size() if world_size is None else world_size)
    if plan.global_batch < plan.world_size:
        raise ValueError(
            f"A global batch of {plan.global_batch} cannot give each of {plan.world_size} ranks a "
            f"sample. Raise it to {plan.world_size} or more, or use fewer ranks."
        )
    return plan


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive runs that cover `range(total)`. The longer ones come first."""
    least, longer = divmod(total, parts)
    start = index * least + min(index, longer)
    return range(start, start + least + (index < longer))
