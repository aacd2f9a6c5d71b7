"""A real Ray, on a host of its own, since Ray listens on all addresses."""

import tempfile
import textwrap

import pytest

from harness.launchers import Launcher
from hosts.namespaces import hosts_or_skip
from launchers.support import SUM

_OPENING = """
import os, pytest, ray, distopt, distopt.ray

def total():
    distopt.init()
    return distopt.rank(), int(distopt.allreduce(distopt.rank() + 1, op=distopt.Sum))

ray.init(num_cpus=3, num_gpus=2, include_dashboard=False, object_store_memory=100_000_000)
"""


@pytest.fixture
def run_on_ray(jobs):
    def run(body):
        # Not under pytest's folders, which are too long for the paths of sockets.
        with hosts_or_skip(1) as hosts, tempfile.TemporaryDirectory() as folder:
            launcher = Launcher("ray", (*hosts.enter(0), "sh", "-c", 'shift; exec "$@"'), {})
            env = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", **hosts.environment()}
            program = _OPENING + textwrap.dedent(body)
            assert jobs.run(program, launcher=launcher, env=env, timeout=280).status == 0

    return run


@pytest.mark.full
def test_launch_returns_raises_and_frees_its_room(run_on_ray):
    run_on_ray("""
        assert distopt.ray.launch(total, 3) == [(0, 6), (1, 6), (2, 6)]

        def fail():
            distopt.init()
            {0: "there"}[distopt.rank()]
            distopt.barrier()

        with pytest.raises(KeyError) as raised:
            distopt.ray.launch(fail)
        assert all(words in str(raised.value.__cause__) for words in ("on rank 1:", "in fail"))
        with pytest.raises(distopt.DistoptError, match="rank 1 on .* exited"):
            distopt.ray.launch(lambda: distopt.init() or distopt.rank() or distopt.barrier())
        with pytest.raises(distopt.DistoptError, match="room for 4 ranks"):
            distopt.ray.launch(total, 4, start_timeout=0.5)
        assert {each["state"] for each in ray.util.placement_group_table().values()} == {"REMOVED"}
    """)


@pytest.mark.full
def test_a_lost_worker_and_horovods_executor(run_on_ray):
    run_on_ray("""
        def die():
            distopt.init()
            distopt.barrier()  # all are through init()
            distopt.rank() == 1 and os._exit(1)
            distopt.barrier()

        with pytest.raises(distopt.DistoptError, match="Ray has lost rank 1"):
            distopt.ray.launch(die)

        import distopt.horovod
        distopt.horovod.install()
        from horovod.ray import RayExecutor

        settings = RayExecutor.create_settings(timeout_s=30)
        executor = RayExecutor(settings, num_workers=2, use_gpu=True)
        executor.start(list, ["ab"], extra_env_vars={"WORD": "a${B}c"})
        assert executor.run(total) == ray.get(executor.run_remote(total)) == [(0, 3), (1, 3)]
        assert executor.execute_single(list.pop) == "b"
        assert executor.execute(lambda own: (own, os.environ["WORD"])) == [
            (["a"], "a${B}c"),
            (["a", "b"], "a${B}c"),
        ]

        def own_gpu():
            import horovod.common.exceptions

            gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            return gpus[distopt.local_rank()] == str(ray.get_gpu_ids()[0]), sorted(gpus)

        assert executor.run(own_gpu) == [(True, ["0", "1"])] * 2
        executor.shutdown()
    """)


@pytest.mark.full
def test_ray_replaces_the_lost_workers_of_an_elastic_job(run_on_ray):
    run_on_ray("""
        from pathlib import Path
        from elastic import plain, support

        def work(folder, fault):
            def at(place, step):
                step == 3 and fault()
                step == 6 and place == "after the commit" and support.await_ranks(state, 3)

            os.chdir(folder)
            state = plain.make_state()
            return plain.train(state, 9, at), distopt.rank()

        kill = os.getcwd(), lambda: support.die_once("kill", 0)
        assert distopt.ray.launch(work, 3, kill, min_np=2) == [(9, 0), (9, 1), (9, 2)]
        assert Path("once-kill").exists()
        plain.assert_undisturbed(Path(), 9)
        with pytest.raises(ZeroDivisionError):
            distopt.ray.launch(work, 2, (os.getcwd(), lambda: 1 / distopt.rank()), min_np=1)

        import distopt.horovod
        distopt.horovod.install()
        from horovod.ray import ElasticRayExecutor

        executor = ElasticRayExecutor(ElasticRayExecutor.create_settings(min_np=2))
        executor.start()
        again = os.getcwd(), lambda: support.die_once("again", 1)
        assert executor.run(lambda: work(*again)) == [(9, 0), (9, 1), (9, 2)]
        plain.assert_undisturbed(Path(), 9)
    """)


@pytest.mark.full
def test_importing_ray_train_leaves_a_job_whole(jobs):
    outcome = jobs.run(f"import ray.train; {SUM}", 2, env={"RAY_TRAIN_V2_ENABLED": "0"})
    assert outcome.status == 0 and outcome.output.count("sum 2") == 2


@pytest.mark.full
def test_init_in_ray_trains_workers(run_on_ray):
    run_on_ray("""
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        def work():
            assert total() == (ray.train.get_context().get_world_rank(), 3)

        for kind in (DataParallelTrainer, TorchTrainer):
            storage = RunConfig(storage_path=os.getcwd())
            kind(work, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
        assert total() == (0, 1)  # the driver is no worker
    """)
