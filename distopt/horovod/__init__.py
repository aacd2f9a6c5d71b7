"""Runs Horovod scripts unchanged: `python -m distopt.horovod script.py`, or call `install()`."""

import multiprocessing.spawn
import os
import sys
from pathlib import Path
from typing import Any

from distopt.horovod.finder import Finder, is_horovod

__all__ = ["install"]

_BOOTSTRAP = str(Path(__file__).absolute().with_name("bootstrap"))


def install() -> None:
    """Makes `import horovod...` give distopt, in this process and in those that it starts.

    Call it before the first such import. It loads no framework, and a second call does nothing.

    >>> import distopt.horovod
    >>> distopt.horovod.install()
    >>> import horovod.torch as hvd
    """
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    for name in list(filter(is_horovod, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, Finder())
    _pass_on_to_new_interpreters()
    _pass_on_to_workers()


def _pass_on_to_new_interpreters() -> None:
    inherited = os.environ.get("PYTHONPATH")
    if not inherited:
        os.environ["PYTHONPATH"] = _BOOTSTRAP
    elif inherited.split(os.pathsep)[0] != _BOOTSTRAP:
        os.environ["PYTHONPATH"] = _BOOTSTRAP + os.pathsep + inherited


class _InstallWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def _pass_on_to_workers() -> None:
    """A worker replaces its `sys.path` with its parent's, and then runs the script's imports."""
    # A fork server, and the workers of libraries such as joblib, get nothing but the path.
    if _BOOTSTRAP not in sys.path:
        sys.path.insert(1, _BOOTSTRAP)
    describe_parent = multiprocessing.spawn.get_preparation_data

    def describe(name: str) -> dict[str, Any]:
        return {**describe_parent(name), "distopt": _InstallWhenUnpickled()}

    multiprocessing.spawn.get_preparation_data = describe
