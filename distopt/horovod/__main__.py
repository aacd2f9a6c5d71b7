"""`python -m distopt.horovod`: runs a program as `python` would, after `install()`."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from distopt.horovod import install

_COMMAND = "python -m distopt.horovod"
_USAGE = f"""\
usage: {_COMMAND} (script.py | -m module | -c code) [argument ...]

Runs a program in which `import horovod` gives distopt. Python's own options, such as -u, go
before `-m distopt.horovod`."""


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            _start(["-m", *rest], os.getcwd())
            _run_module(module, sets_argv=True)
        case ["-c", code, *rest]:
            exec(compile(code, "<string>", "exec"), vars(_start(["-c", *rest], "")))
        case [script, *_] if not script.startswith("-"):
            _run_path(arguments)
        case _:
            _fail(_USAGE)


def _run_path(argv: list[str]) -> None:
    path = os.path.join(os.getcwd(), argv[0])
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file, with a __main__.py
        _start(argv, path)
        if path not in sys.path:
            sys.path.insert(0, path)
        return _run_module("__main__", sets_argv=False)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        _fail(f"{_COMMAND}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}")
    names = vars(_start(argv, os.path.dirname(os.path.realpath(path))))
    names.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec"), names)


def _start(argv: list[str], first_on_path: str) -> ModuleType:
    """Returns the new `__main__`. Unlike runpy's, it lasts for threads and exit handlers."""
    sys.argv[:] = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = first_on_path
    install()
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    return module


def _run_module(name: str, sets_argv: bool) -> None:
    # What the interpreter itself calls for -m.
    runpy._run_module_as_main(name, sets_argv)  # type: ignore[attr-defined]


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
