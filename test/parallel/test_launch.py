"""Starting a job: launchers, MPI's state, worker processes and threads."""

import os

import pytest

from harness.launchers import LAUNCHED_RANK, LAUNCHERS, Launcher

_INIT = "import distopt; distopt.init(); print('size', distopt.size())"
_NO_MPI = {"MPI4PY_LIBMPI": "libnothing.so"}


def test_a_plain_script_is_a_world_of_one_and_loads_no_framework_or_mpi(jobs):
    program = """
        import sys
        sys.modules["mpi4py"] = None
        import distopt
        for _ in range(2):
            distopt.init()
            assert (distopt.rank(), distopt.size(), distopt.allreduce(3)) == (0, 1, 3)
            distopt.shutdown()
        distopt.init()
        assert not {"torch", "tensorflow", "keras", "jax", "mpi4py.MPI"} & set(sys.modules)
    """
    outcome = jobs.run(program, None)
    assert (outcome.status, outcome.output) == (0, "")


def test_importing_under_a_launcher_starts_no_mpi(jobs):
    assert jobs.run("import sys, distopt; assert 'mpi4py.MPI' not in sys.modules").status == 0


@pytest.mark.mpi
def test_a_launcher_without_an_mpi_library(jobs):
    outcome = jobs.run(_INIT, env=_NO_MPI)
    assert outcome.status != 0 and "no MPI library could be loaded" in outcome.output


@pytest.mark.mpi
@pytest.mark.parametrize(("launcher", "library"), [("mpich", "openmpi"), ("openmpi", "mpich")])
def test_the_launcher_of_another_mpi(jobs, launcher, library):
    environment = {**LAUNCHERS[launcher].environment, "MPI4PY_LIBMPI": None}
    environment.update(LAUNCHERS[library].environment)
    environment = {name: value for name, value in environment.items() if value}
    outcome = jobs.run(_INIT, launcher=Launcher("mixed", LAUNCHERS[launcher].command, environment))
    assert outcome.status != 0 and "size 1" not in outcome.output
    assert "DistoptError" in outcome.output and "MPI4PY_LIBMPI" in outcome.output


def slurm_step(tasks):
    """What srun sets without a PMI plugin."""
    values = {"JOB_ID": 7, "JOBID": 7, "STEP_ID": 0, "STEPID": 0, "PROCID": 0, "LOCALID": 0}
    values |= {"NODEID": 0, "NNODES": 1, "NODELIST": "localhost", "STEP_NODELIST": "localhost"}
    values |= {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": tasks}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.mpi
def test_srun_without_pmi_where_mpi_is_asked_for(jobs):
    outcome = jobs.run(_INIT, None, env={**slurm_step(4), "DISTOPT_NETWORK": "mpi"})
    assert outcome.status != 0
    assert "srun started 4 processes" in outcome.output and "--mpi=pmix" in outcome.output


@pytest.mark.parametrize("offer", [{}, {"PMIX_RANK": "0", **_NO_MPI}], ids=["no-pmi", "no-mpi"])
def test_srun_where_mpi_cannot_serve(jobs, offer):
    step = {**slurm_step(2), **offer, "SLURM_JOB_ID": str(os.getpid())}
    tasks = [jobs.start(_INIT, None, env={**step, "SLURM_PROCID": rank}) for rank in "01"]
    for outcome in map(jobs.finish, tasks):
        assert (outcome.status, outcome.output) == (0, "size 2\n")


@pytest.mark.mpi
def test_ranks_on_one_host_listen_on_no_other_address(jobs):
    program = """
        import psutil

        def listening():
            sockets = psutil.Process().net_connections()
            return {each.laddr for each in sockets if each.status == "LISTEN"}

        inherited = listening()  # from mpirun
        import distopt
        distopt.init()
        assert {ip for ip, _ in listening() - inherited} <= {"127.0.0.1", "::1"}
    """
    assert jobs.run(program).status == 0


@pytest.mark.parametrize("offer", [{}, {"PMIX_RANK": "0"}, {"PMI_FD": "99", "PMI_RANK": "0"}])
def test_a_slurm_step_of_one_task_needs_no_mpi(jobs, offer):
    outcome = jobs.run(_INIT, None, env={**slurm_step(1), **offer, **_NO_MPI})
    assert (outcome.status, outcome.output) == (0, "size 1\n")


def test_one_rank_warns_of_an_unknown_variable(jobs):
    outcome = jobs.run(_INIT, env={"DISTOPT_COLOUR": "red"})
    assert outcome.status == 0 and outcome.output.count("no effect: ['DISTOPT_COLOUR']") == 1


@pytest.mark.mpi
def test_communicators_and_joining_again(jobs):
    program = """
        import os, numpy as np, pytest, distopt
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        half = world.Split(world.rank % 2, -world.rank)
        for comm, members in [(half, [[2, 0], [1]][world.rank % 2]), (None, [0, 1, 2])] * 5:
            distopt.init(comm)
            distopt.init()
            distopt.init(comm)
            assert distopt.allgather(world.rank).tolist() == members
            assert world.allreduce(1) == 3
            distopt.shutdown()
        assert len(os.listdir("/proc/self/task")) < 10
        for wrong, error in [("a", TypeError), ([0, 99], ValueError), (MPI.COMM_NULL, ValueError)]:
            with pytest.raises(error, match="comm"):
                distopt.init(wrong)
        distopt.init()
        with pytest.raises(ValueError, match="another comm"):
            distopt.init(half)
        MPI.Finalize()
        with pytest.raises(distopt.DistoptError, match="finalised"):
            distopt.init()
    """
    outcome = jobs.run(program, 3)
    assert (outcome.status, outcome.output) == (0, "")


@pytest.mark.mpi
@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_mpi_with_serialized_threads(jobs, transport):
    program = """
        import mpi4py
        mpi4py.rc.thread_level = "serialized"
        from mpi4py import MPI
        import distopt
        distopt.init()
        assert distopt.synchronize(distopt.allreduce_async(1, op=distopt.Sum)) == 2
        assert MPI.COMM_WORLD.allreduce(1) == 2
    """
    outcome = jobs.run(program, env={"DISTOPT_TRANSPORT": transport})
    assert (outcome.status, outcome.output) == (0, "")


@pytest.mark.mpi
def test_mpi_for_a_single_thread_is_refused(jobs):
    program = f"import mpi4py; mpi4py.rc.thread_level = 'single'; from mpi4py import MPI; {_INIT}"
    outcome = jobs.run(program)
    assert outcome.status != 0 and "MPI_THREAD_SERIALIZED" in outcome.output


def test_ranks_with_different_transports(jobs):
    program = f"""
        import os
        os.environ["DISTOPT_TRANSPORT"] = ["auto", "mpi"][{LAUNCHED_RANK}]
        {_INIT}
    """
    outcome = jobs.run(program)
    assert outcome.status != 0 and "'auto' on rank 0 but 'mpi' on rank 1" in outcome.output


@pytest.mark.parametrize(
    "opening",
    ["", pytest.param("from mpi4py import MPI", marks=pytest.mark.mpi)],
    ids=["plain", "mpi4py"],
)
def test_a_rank_that_raises_before_init_ends_the_job(jobs, opening):
    program = f"""
        {opening}
        import os, distopt
        if {LAUNCHED_RANK} == 1:
            1 / 0
        distopt.init()
    """
    outcome = jobs.run(program, timeout=20)
    assert outcome.status != 0 and "ZeroDivisionError" in outcome.output


def test_children_never_touch_mpi(jobs):
    program = """
        import os, subprocess, sys
        import distopt
        distopt.init()
        handle = distopt.allreduce_async(1, op=distopt.Sum)
        for status, ending in enumerate(["sys.exit()", "barrier()", "synchronize(handle)"]):
            if not (pid := os.fork()):
                distopt.init()
                distopt.shutdown()
                assert distopt.size() == 2
                eval(ending, {**vars(distopt), **globals()})
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == bool(status)
        child = f"import distopt; distopt.init(); assert distopt.rank() == {distopt.rank()}"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert distopt.synchronize(handle) == distopt.allreduce(1, op=distopt.Sum) == 2
    """
    outcome = jobs.run(program)
    assert outcome.status == 0 and outcome.output.count("is a child of a rank") == 4


@pytest.mark.parametrize("size", [None, 2])
def test_workers_know_their_place_though_init_is_under_the_guard(jobs, size):
    program = """
        import multiprocessing, distopt

        def place(sets):
            own = [(each.process_set_id, each.size(), each.included()) for each in sets]
            return distopt.rank(), distopt.size(), distopt.local_rank(), own

        def total():
            distopt.init()
            try:
                return int(distopt.allreduce(5))
            except distopt.DistoptError as error:
                return "is a child of a rank" in str(error)

        if __name__ == "__main__":
            distopt.init()
            sets = [distopt.global_process_set]
            if distopt.size() > 1:
                sets += [distopt.add_process_set([0]), distopt.add_process_set([1])][::-1]
            method = ["spawn", "forkserver"][distopt.rank()]
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.apply(place, [sets]) == place(sets)
                assert pool.apply(total) == (5 if distopt.size() == 1 else True)
    """
    outcome = jobs.run(program, size)
    assert (outcome.status, outcome.output) == (0, "")


def test_data_loader_workers_and_threads(jobs):
    program = """
        import os
        os.environ.pop('OMP_NUM_THREADS', None)
        import torch
        import distopt.torch as dist
        import distopt
        torch.set_num_threads(4 * os.cpu_count())
        distopt.init()
        dist.init()

        class Ranks(torch.utils.data.Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return dist.rank() + 10 * index

        if __name__ == "__main__":
            assert torch.get_num_threads() <= max(1, len(os.sched_getaffinity(0)) // 2)
            for method in ["fork", "fork", "spawn" if dist.rank() else "fork"]:
                loader = torch.utils.data.DataLoader(
                    Ranks(), 2, num_workers=1, multiprocessing_context=method
                )
                totals = [dist.allreduce(batch, op=dist.Sum).tolist() for batch in loader]
                assert totals == [[1, 21], [41, 61]]
            os.environ["OMP_NUM_THREADS"] = "4096"
            dist.shutdown()
            torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
            dist.init()
            assert torch.get_num_threads() == len(os.sched_getaffinity(0)) + 1
    """
    outcome = jobs.run(program, timeout=120)
    assert outcome.status == 0 and outcome.output.count("distopt: OMP_NUM_THREADS") == 1


def test_ranks_that_are_bound_to_one_core_share_it(jobs):
    program = f"""
        import os
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        import numpy as np, distopt
        from distopt.world.lifecycle import current_place
        distopt.init()
        assert current_place().cores == 0.5
        for _ in range(200):
            assert distopt.allreduce(np.ones(50_000), op=distopt.Sum)[-1] == 2
    """
    assert jobs.run(program).status == 0
