"""A rank's place, and the segment of shared memory."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import distopt
from distopt.world.lifecycle import current_world
from harness.launchers import LAUNCHED_RANK, Launcher


@pytest.mark.ranks
def test_ranks_are_numbered_from_zero():
    rank, size = distopt.rank(), distopt.size()
    assert distopt.allgather(np.array(rank)).tolist() == list(range(size))
    assert (distopt.local_rank(), distopt.local_size()) == (rank, size)
    assert (distopt.cross_rank(), distopt.cross_size(), distopt.is_homogeneous()) == (0, 1, True)
    assert distopt.global_process_set.ranks == list(range(size))


@pytest.mark.ranks(1, 2)
def test_calls_after_shutdown_point_to_init():
    distopt.shutdown()
    distopt.shutdown()
    assert not distopt.is_initialized()
    for call in (distopt.rank, distopt.barrier, lambda: distopt.allreduce(np.ones(1))):
        with pytest.raises(ValueError, match=r"call init\(\) first"):
            call()


@pytest.mark.ranks(2, transports=["auto", "mpi"])
def test_the_transport_is_the_one_asked_for_and_leaves_no_file():
    network = "mpi" if distopt.mpi_enabled() else "zeromq"
    expected = {"auto": "shared memory", "mpi": network}[os.environ["DISTOPT_TRANSPORT"]]
    assert current_world().transport == expected
    distopt.barrier()
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = [line for line in lines if "/dev/shm/distopt" in line]
    assert all(line.endswith("(deleted)") for line in mapped) and (mapped or expected == network)


@pytest.mark.parametrize("fault", ["no room", "no folder", "another folder"])
def test_without_a_segment_the_network_carries_the_job(jobs, tmp_path, fault):
    for name in "01":
        (tmp_path / name).mkdir()
    program = f"""
        import os, resource, numpy as np, distopt
        from distopt.world import segment

        os.chdir(str({LAUNCHED_RANK}))
        segment.DIRECTORY = "missing" if {fault!r} == "no folder" else "."
        segment.PROCESSES = "missing"
        if {fault!r} == "no room":
            reserve = os.posix_fallocate
            def reserve_under_a_limit(*arguments):
                limits = resource.getrlimit(resource.RLIMIT_FSIZE)
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
                try:
                    reserve(*arguments)
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            os.posix_fallocate = reserve_under_a_limit
        distopt.init()
        assert (distopt.allreduce(np.ones(1_000_000), op=distopt.Sum) == 2).all()
        assert not os.listdir()
    """
    outcome = jobs.run(program)
    assert outcome.status == 0 and outcome.output.count("the network carries the tensors") == 1


@pytest.mark.mpi
def test_a_full_dev_shm(jobs):
    """MPI has taken its own share by then. The job has a /dev/shm of its own."""
    own_mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    own_mount += ['mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*own_mount, "true"], check=False).returncode:
        pytest.skip("this system allows no user namespaces; the test above covers the fallback")
    program = """
        import glob, os, shutil, numpy as np, distopt
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 0:
            filler = os.open("/dev/shm/filler", os.O_CREAT | os.O_WRONLY)
            os.posix_fallocate(filler, 0, shutil.disk_usage("/dev/shm").free - 900_000)
        distopt.init()
        assert (distopt.allreduce(np.ones(1_000_000), op=distopt.Sum) == 2).all()
        assert not glob.glob("/dev/shm/distopt*")
    """
    launcher = Launcher("small", (*own_mount, *jobs.launcher.command), jobs.launcher.environment)
    outcome = jobs.run(program, launcher=launcher)
    assert outcome.status == 0 and outcome.output.count("No space left on device") == 1
