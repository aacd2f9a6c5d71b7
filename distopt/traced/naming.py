"""Names for variables and process sets, in errors, graphs and files."""

from typing import Any

from distopt.collectives.arguments import check_name
from distopt.world import process_sets
from distopt.world.process_sets import ProcessSet, global_process_set, is_member

_INNER = "inner"


def label_of(variable: Any) -> str:
    """What errors call a variable, or a tensor whose gradient is taken."""
    return check_name(getattr(variable, "path", None) or getattr(variable, "name", "a tensor"))


def members_of(process_set: ProcessSet) -> str:
    """Names a set in a graph or a file. Its id would not do, since ids are used again."""
    if process_set is global_process_set:
        return ""
    if process_set is process_sets.inner_set:
        return _INNER
    if not isinstance(process_set, ProcessSet) or process_set.ranks is None:
        is_member(process_set)  # which explains. A set that has been removed keeps its ranks.
    return ",".join(map(str, process_set.ranks))


def set_of(members: str) -> ProcessSet:
    if members == _INNER:
        return process_sets.inner_set
    return process_sets.with_ranks(map(int, members.split(","))) if members else global_process_set
