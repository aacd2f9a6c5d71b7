"""The mix of soak.py on every transport: briefly, or at length with `make soak`."""

import os

import pytest

import soak
from hosts.namespaces import hosts_or_skip

OPERATIONS = int(os.environ.get("SOAK_OPERATIONS", "500"))
SECONDS = 120 + OPERATIONS // 20

pytestmark = pytest.mark.timeout(SECONDS + 120)


@pytest.mark.ranks(4, transports=("auto", "mpi"), timeout=SECONDS)
def test_arrays():
    soak.run("distopt", OPERATIONS)


@pytest.mark.ranks(4, transports=["torch"], timeout=SECONDS)
def test_tensors():
    soak.run("distopt.torch", OPERATIONS)


def test_between_hosts(jobs):
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, [2, 2])
        program = f"import distopt, soak; distopt.init(); soak.run('distopt', {OPERATIONS})"
        assert jobs.run(program, 4, launcher=launcher, timeout=SECONDS).status == 0
