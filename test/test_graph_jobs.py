"""TensorFlow and JAX in jobs of their own: imports, threads, Ctrl-C, stalls and exits."""

import re
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "tensorflow_loop.py"

# Rank 1 waits for good, once both have run the step.
ALONE = """
    import os, signal, sys, threading, time
    import numpy as np
    import distopt
    from distopt.keras.collectives import {0} as backend

    total = lambda x: backend.allreduce([x], "gradients", distopt.Sum)[0]
    if "{0}" == "jax":
        import jax
        distopt.init()
        compiled = jax.jit(total)
    else:
        import tensorflow as tf
        distopt.tensorflow.init()
        share = max(1, len(os.sched_getaffinity(0)) // 2)
        assert tf.config.threading.get_intra_op_parallelism_threads() in (0, share)
        compiled = tf.function(total)
    step = lambda: print("total", float(compiled(np.float32(1))))
    step()
"""


@pytest.mark.full
def test_the_tensorflow_loop_learns_the_digits(jobs):
    outcome = jobs.run(EXAMPLE, args=["--epochs", "5"], timeout=120)
    assert outcome.status == 0
    assert float(re.search(r"accuracy on 2 ranks: ([\d.]+)%", outcome.output)[1]) > 95


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
@pytest.mark.full
def test_ctrl_c_ends_a_compiled_wait_unless_the_program_handles_it(jobs, framework):
    program = """
    def step_with_ctrl_c(delay):
        if distopt.rank() == 1:
            while not os.path.exists("sent"):
                time.sleep(0.02)
            time.sleep(delay)
        else:
            threading.Timer(1, press_ctrl_c).start()
        step()

    def press_ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)
        open("sent", "w").close()

    signal.signal(signal.SIGINT, lambda *_: print("handled"))
    step_with_ctrl_c(0.2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if distopt.rank() == 0:
        step_with_ctrl_c(0)
    while not distopt.world.lifecycle.current_world().engine.interrupted:
        time.sleep(0.02)
    """
    outcome = jobs.run(ALONE.format(framework) + program)
    assert outcome.status != 0 and "KeyboardInterrupt" in outcome.output
    assert "handled" in outcome.output and outcome.output.count("total 2.0") == 4


def test_a_stall_in_compiled_code_names_the_rank(jobs):
    program = """
    distopt.shutdown()
    os.environ["DISTOPT_TIMEOUT_SECONDS"] = "3"  # not meant for the imports
    distopt.init()
    time.sleep(600 * distopt.rank())
    step()
    """
    outcome = jobs.run(ALONE.format("jax") + program, env={"DISTOPT_GRACE_SECONDS": "0"})
    assert outcome.status != 0
    assert re.search(r"StallError: allreduce 'gradients'.*rank 1", outcome.output)


def test_jax_finishes_its_steps_before_the_rank_leaves_and_loads_no_other_framework(jobs):
    program = """
        import sys, time
        import distopt.keras.callbacks, distopt.keras.layers, jax
        from distopt.keras.collectives import jax as backend

        distopt.keras.layers.SyncBatchNormalization()
        assert not {"tensorflow", "tf_keras", "torch"} & set(sys.modules)
        distopt.init()
        total = lambda x: backend.allreduce([x @ x], "gradients", distopt.Sum)[0]
        step = jax.jit(total)
        ones = jax.numpy.ones((300, 300))
        step(ones).block_until_ready()
        if distopt.rank() == 0:
            time.sleep(1)
            print("totals", [float(step(ones)[0, 0]) for _ in range(3)])
        else:
            for _ in range(3):
                step(ones)
    """
    outcome = jobs.run(program, env={"KERAS_BACKEND": "jax"})
    assert outcome.status == 0 and "totals [600.0, 600.0, 600.0]" in outcome.output
