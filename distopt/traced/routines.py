"""Python that a graph runs on some of its tensors: the lossy methods, which are written once."""

import itertools
import weakref
from collections.abc import Callable, Sequence

from distopt.base.errors import DistoptError
from distopt.traced.checks import View, array_of
from distopt.training.active import Table

_numbers = itertools.count()
_routines: "weakref.WeakValueDictionary[str, Routine]" = weakref.WeakValueDictionary()


class Routine:
    """`rewrite` changes the tensors in place, as arrays on the host, and must not keep them.

    A graph knows a routine only by its name, so whoever traces it must keep it.
    """

    def __init__(self, rewrite: Callable[[list[Table]], None]) -> None:
        self.name, self.rewrite = f"routine {next(_numbers)}", rewrite
        _routines[self.name] = self


def routine_named(name: str) -> Routine:
    if (routine := _routines.get(name)) is None:
        raise DistoptError("This graph has outlived its optimizer. Trace it again.")
    return routine


def run_routine(name: str, views: Sequence[View]) -> None:
    """For the core."""
    routine_named(name).rewrite(list(map(array_of, views)))
