"""`distopt report` on the timelines of real training, in which rank 1 sleeps."""

import re
import sys

import pytest

import commands

pytestmark = pytest.mark.full

TORCH = """
    import os, signal, time, torch
    import distopt.torch as dist

    dist.init()
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model)
    for step in range(12):
        time.sleep(0.2 * dist.rank())
        optimizer.zero_grad()
        model(torch.randn(8, 64)).sum().backward()
        optimizer.step()
    if dist.rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
"""
DDP = """
    import time, torch
    import distopt.torch.backend

    torch.distributed.init_process_group("distopt")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    alone, _ = torch.distributed.new_subgroups(1)
    for step in range(12):
        time.sleep(0.2 * torch.distributed.get_rank())
        model(torch.randn(8, 64)).sum().backward()
        torch.distributed.barrier(alone)
"""
KERAS = """
    import time, keras, numpy as np
    import distopt.keras as dist

    dist.init()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(dist.DistributedOptimizer(keras.optimizers.SGD(0.01)), loss="mse")
    seconds = 0.2 * dist.rank()
    nap = keras.callbacks.LambdaCallback(on_batch_begin=lambda *_, **__: time.sleep(seconds))
    x = np.random.rand(48, 4)
    model.fit(x, x[:, :1], batch_size=8, epochs=2, verbose=0, callbacks=[nap])
"""


@pytest.mark.parametrize(
    ("program", "env", "steps"),
    [
        (TORCH, {"DISTOPT_OVERLAP": "off"}, 11),
        (TORCH, {"DISTOPT_OVERLAP": "on", "DISTOPT_FUSION_THRESHOLD": "20000"}, 10),
        (DDP, {}, 11),
        (KERAS, {"KERAS_BACKEND": "jax"}, 11),
    ],
    ids=["torch", "overlap", "ddp", "keras"],
)
def test_the_rank_that_sleeps_is_named(jobs, tmp_path, program, env, steps):
    env = {**env, "DISTOPT_TIMELINE": "trace.json", "DISTOPT_GRACE_SECONDS": "0"}
    outcome = jobs.run(program, env=env, timeout=240)
    assert (outcome.status == 0) == (program is not TORCH)  # which ends by a kill
    report = commands.run([sys.executable, "-m", "distopt", "report", "trace.json"], tmp_path, {})
    assert report.status == 0 and (tmp_path / "trace.png").exists()
    assert re.match(rf"2 ranks, {steps} steps of .* allreduce '", report.out)
    [waiting] = re.findall(r"^0 .* (\d+)%  rank 1$", report.out, re.MULTILINE)
    assert int(waiting) > 30 and re.search(r"^Rank 1 on \S+ is slow", report.out, re.MULTILINE)
