"""`python -m distopt.horovod` and `install()`, without a framework."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from harness.launchers import base_environment

SHIM = ("-m", "distopt.horovod")

DESCRIBE_ITSELF = """
    import atexit, json, pickle, sys

    class Own:
        pass

    def describe():
        names = [globals().get(name) for name in ("__name__", "__file__", "__package__")]
        spec = __spec__ and __spec__.name
        survives = type(pickle.loads(pickle.dumps(Own()))) is Own
        print(json.dumps([sys.argv, sys.path, names, spec, survives, sorted(globals())]))

    atexit.register(describe)
    sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python where a broken Horovod is installed."""
    write(tmp_path / "installed/horovod/__init__.py", "raise ImportError('broken')")
    write(tmp_path / "installed/horovod/leftover.py", "")
    env = base_environment()
    env["PYTHONPATH"] += os.pathsep + str(tmp_path / "installed")

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


def succeeds(outcome):
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.parametrize(
    "program",
    [["my app/__main__.py"], ["my app"], ["-m", "tool"], ["-c", textwrap.dedent(DESCRIBE_ITSELF)]],
    ids=["script", "folder", "module", "code"],
)
def test_a_program_sees_what_plain_python_shows_it(python, tmp_path, program):
    write(tmp_path / "my app/__main__.py", DESCRIBE_ITSELF)
    write(tmp_path / "tool.py", DESCRIBE_ITSELF)
    arguments = [*program, "-m", "--help", "a 'b'", ""]
    plain, shimmed = python(*arguments), python(*SHIM, *arguments)
    assert plain.returncode == shimmed.returncode == 7
    seen = json.loads(shimmed.stdout)
    assert Path(seen[1].pop(1)).match("distopt/horovod/bootstrap")  # for workers
    assert seen == json.loads(plain.stdout)


def test_failures_end_as_in_plain_python(python, tmp_path):
    write(tmp_path / "fails.py", "1 / 0")
    for arguments, status, message in [
        (["fails.py"], 1, "ZeroDivisionError"),
        (["absent.py"], 2, "can't open file"),
        (["-m", "absent"], 1, "No module named absent"),
        (["-u", "fails.py"], 2, "usage:"),
    ]:
        outcome = python(*SHIM, *arguments)
        assert outcome.returncode == status
        assert message in outcome.stderr


@pytest.mark.parametrize("by_call", [False, True])
def test_child_processes_get_distopt_too(python, tmp_path, by_call):
    program = """
        import multiprocessing, os, subprocess, sys
        import distopt, horovod.common

        def check():
            assert horovod.common.rank is distopt.rank
            assert sys.path[0] == os.path.dirname(__file__)

        def check_with_a_child(method):
            check()
            start(method, check)

        def start(method, target, *args):
            worker = multiprocessing.get_context(method).Process(target=target, args=args)
            worker.start()
            worker.join()
            assert worker.exitcode == 0

        if __name__ == "__main__":
            start("spawn", check_with_a_child, "spawn")
            start("forkserver", check)
            code = "from horovod.common import rank; import distopt; assert rank is distopt.rank"
            subprocess.run([sys.executable, "-c", code], check=True)
    """
    prelude = "import distopt.horovod; distopt.horovod.install()" * by_call
    write(tmp_path / "app/main.py", prelude + textwrap.dedent(program))
    write(tmp_path / "app/horovod/__init__.py", "raise ImportError('a checkout beside the script')")
    succeeds(python(*(() if by_call else SHIM), "app/main.py"))


def test_workers_that_copy_the_path_get_distopt_too(python):
    program = """
        import joblib
        import horovod.common as hvd

        def version():
            import horovod
            return horovod.__version__, hvd.rank.__module__

        [seen] = joblib.Parallel(2, backend="loky")([joblib.delayed(version)()])
        assert seen == ("0.28.1", "distopt.world.queries")
    """
    succeeds(python(*SHIM, "-c", textwrap.dedent(program)))


def test_modules_are_found_and_what_is_not_offered_raises_on_use(python, tmp_path):
    program = """
        import importlib.util, pickle, sys, types
        import pytest
        import distopt.horovod

        sys.modules["horovod"] = sys.modules["horovod.keras"] = types.ModuleType("imported earlier")
        distopt.horovod.install()
        import horovod, horovod.keras, horovod.mxnet, horovod.spark.keras
        from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
        from horovod.common.util import extension_available, mpi_built
        from horovod.keras import *
        from horovod.keras.elastic import KerasState
        from horovod.ray import ElasticRayExecutor
        from horovod.runner.launch import run_commandline
        from horovod.spark.common.store import Store

        distopt.horovod.install()
        assert sys.modules["horovod"] is horovod and horovod.__version__ == "0.28.1"
        assert HorovodInternalError is distopt.PeerLostError
        assert horovod.keras.elastic.run is distopt.elastic.run
        assert rank is distopt.rank and "rank" in dir(horovod.keras)
        assert pickle.loads(pickle.dumps(DistributedOptimizer)) is DistributedOptimizer
        assert importlib.util.find_spec("horovod.torch") and extension_available("torch")
        assert not importlib.util.find_spec("horovod.leftover") and not extension_available("mxnet")
        assert not hasattr(horovod.keras, "absent")

        class Own(Store):
            pass

        for use, what in [
            (Own, "Horovod on Spark"),
            (run_commandline, "horovodrun's insides"),
            (horovod.mxnet.init, "MXNet"),
            (horovod.spark.run, "Horovod on Spark"),
            (horovod.spark.keras.KerasEstimator, "Horovod on Spark"),
            (Store.create, "Horovod on Spark"),
        ]:
            with pytest.raises(NotImplementedError, match=f"distopt does not offer {what}"):
                use()

        distopt.init()
        assert mpi_built() and mpi_threads_supported() and not mpi_enabled()
        assert not any(ask() for ask in (nccl_built, gloo_built, gloo_enabled, cuda_built))
        assert not {"torch", "tensorflow", "keras", "mpi4py.MPI"} & set(sys.modules)
    """
    write(tmp_path / "main.py", program)
    succeeds(python("main.py"))


def test_mpi_is_not_built_where_no_library_loads(jobs):
    program = "import distopt; assert not (distopt.mpi_built() or distopt.mpi_threads_supported())"
    assert jobs.run(program, None, env={"MPI4PY_LIBMPI": "libabsent.so"}).status == 0
