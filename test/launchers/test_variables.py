"""RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as Kubernetes's training operators set them."""

import re

import pytest

from commands import wait_until
from distopt.world.launcher import find_launcher
from distopt.world.stores.joining import first_node
from harness.launchers import Launcher
from hosts.namespaces import hosts_or_skip
from launchers.support import PLAIN, SUM, free_port, variables


def start_each(jobs, program, environments):
    return [jobs.start(program, None, env=env, launcher=PLAIN) for env in environments]


def test_pods_that_start_in_any_order_need_no_torch(jobs):
    program = """
        import sys
        sys.modules["torch"] = sys.modules["mpi4py"] = None
        import numpy as np, distopt
        print("started", flush=True)
        distopt.init()
        total = distopt.allreduce(np.full(300_000, distopt.rank() + 1), op=distopt.Sum)
        print("result", set(total.tolist()), distopt.local_size(), distopt.cross_size())
    """
    with hosts_or_skip(2) as hosts:

        def start(rank, host):
            enter = Launcher("pod", (*hosts.enter(host), "sh", "-c", 'shift; exec "$@"'), {})
            env = {**variables(rank, 3, 23456, "host0"), "DISTOPT_SECRET": "from a Secret"}
            return jobs.start(program, 1, env=env, launcher=enter)

        pods = [start(2, 1), start(1, 1)]
        wait_until(lambda: all("started" in jobs.output_of(pod) for pod in pods))
        outcomes = list(map(jobs.finish, [*pods, start(0, 0)]))
    results = [(each.status, each.output.partition("result ")[2]) for each in outcomes]
    assert results == [(0, "{6} 2 1\n"), (0, "{6} 2 2\n"), (0, "{6} 1 2\n")]


@pytest.mark.parametrize("first", [pytest.param("torch", marks=pytest.mark.full), "distopt"])
def test_the_script_has_a_process_group_on_the_same_port(jobs, first):
    program = f"""
        import torch, distopt
        starts = [distopt.init, lambda: torch.distributed.init_process_group("gloo")]
        for start in starts[:: {1 if first == "distopt" else -1}]:
            start()
        torch.distributed.all_reduce(theirs := torch.ones(()))
        print("sums", int(theirs), distopt.allreduce(1, op=distopt.Sum))
        torch.distributed.destroy_process_group()
    """
    port, loopback = free_port(), {"GLOO_SOCKET_IFNAME": "lo"}
    started = start_each(jobs, program, [variables(rank, 2, port) | loopback for rank in (0, 1)])
    for outcome in map(jobs.finish, started):
        assert outcome.status == 0 and "sums 2 2" in outcome.output


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"RANK": ""}, r"rank None of 2\).* Give each process its RANK"),
        ({"RANK": "2"}, r"rank 2 of 2"),
        ({"WORLD_SIZE": "two"}, r"rank 1 of None"),
        ({"WORLD_SIZE": ""}, r"rank 1 of None"),
        ({"MASTER_ADDR": " "}, "MASTER_ADDR is ''"),
        ({"MASTER_ADDR": "a;b"}, "MASTER_ADDR is 'a;b'"),
        ({"MASTER_PORT": "tcp://10.0.0.1:80"}, "MASTER_PORT is 'tcp"),
        ({"DISTOPT_TIMEOUT_SECONDS": "0.3"}, "StallError: .* Rank 0 is to be at tcp://127.0.0.1"),
        ({"DISTOPT_TIMEOUT_SECONDS": "0.3", "RANK": "0"}, r"StallError: .* the ranks \[1\]"),
    ],
)
def test_one_of_several_never_becomes_a_job_of_one(jobs, changed, message):
    outcome = jobs.run(SUM, None, env=variables(1, 2, free_port()) | changed, launcher=PLAIN)
    assert outcome.status == 1 and re.search(message, outcome.output)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 3), (1, 3), (1, 3)], "Two processes claim to be rank 1"),
        ([(0, 2), (1, 3)], "size is 2 on rank 0, but 3 on rank 1"),
    ],
)
def test_ranks_that_contradict_each_other_all_hear_of_it(jobs, places, message):
    port = free_port()
    for outcome in map(jobs.finish, start_each(jobs, SUM, [variables(*p, port) for p in places])):
        assert outcome.status == 1 and message in outcome.output


def test_which_launcher_counts():
    def found(**environment):
        launcher = find_launcher(environment)
        return launcher and (launcher.name.split()[0], launcher.rank, launcher.speaks_mpi)

    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
    plain = {"RANK": " 1 ", "WORLD_SIZE": "2"}
    assert found() is found(WORLD_SIZE="1") is found(RANK="0", MASTER_ADDR="a") is None
    assert found(**step) == ("srun", 3, False)
    assert found(**step, TORCHELASTIC_RUN_ID="", RANK="1") == ("torchrun", 1, False)
    assert found(**plain, OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_RANK="0") == ("Open", 0, True)
    assert found(**plain, SLURM_STEP_NUM_TASKS="1", SLURM_PROCID="0") == ("a", 1, False)
    assert found(**plain, OMPI_COMM_WORLD_SIZE="1", OMPI_COMM_WORLD_RANK="0") == ("a", 1, False)


@pytest.mark.parametrize(
    ("listed", "first"),
    [("a", "a"), ("gpu[01-04,07],cpu3", "gpu01"), ("b7,c[1-2]", "b7"), ("r[2,4]n[08-9]", "r2n08")],
)
def test_the_first_node_of_a_slurm_list(listed, first):
    assert first_node(listed) == first
