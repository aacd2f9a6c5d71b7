"""Runs tests on real ranks.

The body of a test marked `ranks` runs on every rank of a fresh world, after `init()`:

    @pytest.mark.ranks          # on 1, 2, 3 and 4 ranks
    @pytest.mark.ranks(2, 3)    # on these sizes

The sizes take turns at the transports ("mpi" is the network alone, which is ZeroMQ under
`--mpi=none`), and `--full` runs each size on every transport. Keywords:
`transports` names those to use at every size, `timeout` is in seconds, and `env` holds variables
that the processes must start with. Arguments are pickled, so `tmp_path` is the only useful fixture.

A test that needs a job of its own uses the `jobs` fixture.
"""

import inspect
import re

import pytest

from harness.jobs import Jobs
from harness.launchers import LAUNCHERS
from harness.pool import SIZE, Pool, RanksFailed

_TRANSPORTS = ("auto", "mpi")
_TIMEOUT_SECONDS = 120
_POOL = pytest.StashKey[Pool]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every size on every transport")
    parser.addoption("--transport", help="the transport for tests that name none")
    parser.addoption("--env", action="append", default=[], help="NAME=VALUE for the pool's ranks")
    parser.addoption(
        "--mpi", choices=LAUNCHERS, default="mpich", help="the MPI to run ranks on, if any"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, transports, timeout, env): see conftest.py")
    config.addinivalue_line("markers", "mpi: is about MPI itself, and so not run by --mpi=none")
    config.addinivalue_line("markers", "full: takes long, and so runs with --full only")


def pytest_runtest_setup(item):
    if item.get_closest_marker("mpi") and item.config.option.mpi == "none":
        pytest.skip("is about MPI")
    if item.get_closest_marker("full") and not item.config.option.full:
        pytest.skip("runs with --full")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    if not (mark := metafunc.definition.get_closest_marker("ranks")):
        return
    chosen = metafunc.config.option.transport
    named = mark.kwargs.get("transports", chosen and [chosen])
    worlds = []
    for size in mark.args or range(1, SIZE + 1):
        by_turns = _TRANSPORTS if metafunc.config.option.full else [_TRANSPORTS[size % 2]]
        worlds += [(size, transport) for transport in (named or by_turns if size > 1 else ["auto"])]
    ids = [f"{size}-{transport}" for size, transport in worlds]
    metafunc.parametrize("_world", worlds, ids=ids, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Tests that need the same processes run together, and under xdist on one worker."""
    for item in items:
        if item.get_closest_marker("ranks"):
            pool = "-".join(["pool", *_environment_of(item).values()])
            item.add_marker(pytest.mark.xdist_group(re.sub(r"\W", "-", pool)))
    yield
    items.sort(key=lambda item: sorted(_environment_of(item).items()))


def pytest_pyfunc_call(pyfuncitem):
    if not (mark := pyfuncitem.get_closest_marker("ranks")):
        return None
    function, given = pyfuncitem.function, pyfuncitem.funcargs
    arguments = {name: given[name] for name in inspect.signature(function).parameters}
    timeout = mark.kwargs.get("timeout", _TIMEOUT_SECONDS)
    try:
        _pool_for(pyfuncitem).run(function, arguments, *given["_world"], timeout)
    except RanksFailed as failure:
        raise pytest.fail.Exception(str(failure), pytrace=False) from None
    return True


@pytest.fixture(autouse=True)
def _world(request):
    return getattr(request, "param", None)


@pytest.fixture(scope="session", autouse=True)
def _close_pool(request):
    yield
    if pool := request.config.stash.get(_POOL, None):
        pool.close()


@pytest.fixture
def jobs(request, tmp_path):
    started = Jobs(LAUNCHERS[request.config.option.mpi], tmp_path)
    yield started
    started.close()


def _environment_of(item):
    mark = item.get_closest_marker("ranks")
    given = dict(pair.split("=", 1) for pair in item.config.option.env)
    return {**given, **mark.kwargs.get("env", {})} if mark else {}


def _pool_for(item):
    stash, env = item.config.stash, _environment_of(item)
    pool = stash.get(_POOL, None)
    if pool is None or not pool.is_alive or pool.env != env:
        if pool:
            pool.close()
        pool = stash[_POOL] = Pool(LAUNCHERS[item.config.option.mpi], env)
    return pool
