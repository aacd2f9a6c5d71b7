"""A script may set `CUDA_VISIBLE_DEVICES` after `init()`, since CUDA reads it only as it starts.

The frameworks and the launcher are real. The driver only notes what it would have read.
"""

import os
import subprocess

import pytest

_DRIVER = """
    #include <stdio.h>
    #include <stdlib.h>
    extern "C" {
    char seen[64];
    int cuInit(unsigned) {
      const char* visible = getenv("CUDA_VISIBLE_DEVICES");
      if (!*seen) snprintf(seen, sizeof seen, "%s", visible ? visible : "all");
      return 100;  // CUDA_ERROR_NO_DEVICE
    }
    }
"""

_PROGRAM = """
    import ctypes, os
    from unittest import mock
    import distopt.horovod

    distopt.horovod.install()
    import jax, tensorflow as tf, torch

    # This PyTorch may have no CUDA to start.
    starters = {name: mock.Mock() for name in ("_lazy_init", "is_available", "device_count")}
    with mock.patch.multiple(torch.cuda, **starters):
        import horovod.tensorflow, horovod.tensorflow.keras, horovod.torch

        for hvd in horovod.torch, horovod.tensorflow, horovod.tensorflow.keras:
            hvd.init()
            assert hvd.allgather_object(hvd.local_rank()) == [0, 1]
            hvd.nccl_built(), hvd.cuda_built()
    assert not any(starter.called for starter in starters.values())
    assert not jax._src.xla_bridge.backends_are_initialized()

    seen = (ctypes.c_char * 64).in_dll(ctypes.CDLL("libcuda.so.1"), "seen")
    assert seen.value == b""
    os.environ["CUDA_VISIBLE_DEVICES"] = own = str(7 - hvd.local_rank())
    assert horovod.tensorflow.allreduce(tf.ones(1)) == 1
    assert seen.value.decode() == (own if tf.test.is_built_with_cuda() else ""), seen.value
"""


@pytest.mark.full
def test_nothing_starts_cuda_before_the_script_uses_a_device(jobs, tmp_path):
    command = ["g++", "-shared", "-fPIC", "-xc++", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(command, input=_DRIVER, text=True, check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    env = {"LD_LIBRARY_PATH": path, "KERAS_BACKEND": "tensorflow"}
    assert jobs.run(_PROGRAM, 2, env=env, timeout=240).status == 0
