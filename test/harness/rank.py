"""One process of a pool. Each test gets a world of its own, over the first few ranks."""

import ast
import faulthandler
import gc
import importlib
import importlib.machinery
import os
import pickle
import sys
import traceback
import warnings
from multiprocessing.connection import Client

from _pytest.assertion.rewrite import rewrite_asserts

import distopt
from distopt.world.lifecycle import current_world
from harness.launchers import TESTS


class _ExplainingLoader(importlib.machinery.SourceFileLoader):
    """Makes a failed assert show its values, as it does in pytest's own process."""

    def get_code(self, fullname):
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


def _find_tests(folder):
    if not (folder.startswith(str(TESTS)) and os.path.isdir(folder)):
        raise ImportError(folder)
    return importlib.machinery.FileFinder(folder, (_ExplainingLoader, [".py"]))


def _run(where, arguments, members, transport):
    os.environ["DISTOPT_TRANSPORT"] = transport
    distopt.init(members)
    engine, folder = current_world().engine, os.getcwd()
    failure = None
    try:
        module, name = where
        function = getattr(importlib.import_module(module), name)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="distopt")
            function(**pickle.loads(arguments))
    except BaseException:
        failure = traceback.format_exc()
    os.chdir(folder)
    # Leaving also frees the ranks that wait for one that has failed.
    distopt.shutdown()
    engine.wait_until_closed()
    return failure, engine.broken


def main():
    sys.path_hooks.insert(0, _find_tests)
    sys.path_importer_cache.clear()
    faulthandler.enable()
    distopt.init()
    rank = distopt.rank()
    distopt.shutdown()
    connection = Client(sys.argv[1], "AF_UNIX")
    connection.send(rank)
    modules = 0
    while True:
        if len(sys.modules) > modules + 100:
            # Frameworks leave millions of objects, which every full collection would visit.
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        try:
            where, arguments, size, transport, timeout = connection.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(timeout)
        connection.send(_run(where, arguments, list(range(size)), transport))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
