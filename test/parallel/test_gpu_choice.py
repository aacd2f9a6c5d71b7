"""Each rank gets its own GPU. The frameworks are real, and only CUDA's answers are made up."""

import ctypes
import subprocess
from unittest import mock

import pytest
import torch

from distopt.cli import installed
from distopt.torch.distributed.gpus import identity
from distopt.world import gpus
from distopt.world.topology import Place
from gpu_marks import needs_gpu

_PROGRAM = """
    import os
    from unittest import mock
    from mpi4py import MPI
    import distopt
    from distopt.world import gpus

    rank, started = MPI.COMM_WORLD.rank, []
    if rank == 1:
        import jax, tensorflow, torch
    distopt.init()
    if rank == 0:
        raise SystemExit
    import jax, tensorflow as tf, torch
    import distopt.torch

    answers = {
        "_cuda_init": lambda: started.append("torch"),
        "_cuda_getDeviceCount": lambda: 4,
        "_cuda_setDevice": started.append,
    }
    mock.patch.multiple(torch._C, create=True, **answers).start()
    mock.patch.multiple(torch.cuda, _cudart=1, device_count=lambda: 4).start()
    distopt.torch.init()
    torch.ones(1, requires_grad=True).backward()
    assert not started
    torch.cuda.init()

    from tensorflow.python import pywrap_tfe
    listed = [b"/physical_device:CPU:0", *(b"/physical_device:GPU:%d" % i for i in range(4))]
    pywrap_tfe.TF_ListPhysicalDevices = lambda: listed
    from distopt.tensorflow.dlpack import cuda_index
    started += [len(tf.config.get_visible_devices("GPU")), cuda_index()]
    # As Horovod's scripts choose.
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[3], "GPU")
    started.append(tf.config.get_visible_devices("GPU")[0].name)

    from jax._src import hardware_utils, xla_bridge
    hardware_utils.has_visible_nvidia_gpu, gpus.count = lambda: True, lambda: 4
    def start_cuda():
        started.append(xla_bridge._options_from_jax_configs("cuda")["visible_devices"])
    xla_bridge.register_backend_factory("cuda", start_cuda)
    jax.devices()
    print(rank, "has", started)
"""


@pytest.mark.full
def test_whether_a_framework_is_imported_before_init_or_after(jobs):
    outcome = jobs.run(_PROGRAM, 3, timeout=180)
    assert outcome.status == 0
    for rank in (1, 2):
        expected = ["torch", rank, 1, rank, "/physical_device:GPU:3", [rank]]
        assert f"{rank} has {expected}" in outcome.output


@pytest.mark.parametrize(("local_rank", "count", "expected"), [(5, 4, 1), (3, 1, 0)])
def test_with_fewer_gpus_in_sight_than_ranks(local_rank, count, expected):
    cuda = mock.Mock(is_initialized=lambda: False, device_count=lambda: count)
    cuda._lazy_call = lambda call: call()
    with mock.patch.object(gpus, "_place", Place(local_rank=local_rank)):
        gpus._choose_in_torch(mock.Mock(cuda=cuda))
        cuda.is_initialized = lambda: True
        gpus._choose_in_torch(mock.Mock(cuda=cuda))
    cuda.set_device.assert_called_once_with(expected)


def test_gpus_that_are_all_number_0_are_told_apart_by_the_driver(tmp_path, monkeypatch):
    """As under Slurm with torch 2.4, which knows no UUID."""
    source = """
        #include <stdlib.h>
        extern "C" {
        int cuInit(unsigned) { return 0; }
        int cuDeviceGetCount(int* count) { *count = 1; return 0; }
        int cuDeviceGet(int* device, int index) { *device = index + 7; return 0; }
        int cuDeviceGetUuid(char* id, int device) { id[15] = *getenv("SLOT") + device; return 0; }
        }
    """
    library = tmp_path / "libcuda.so"
    subprocess.run(["g++", "-shared", "-xc++", "-o", library, "-"], input=source, text=True)
    monkeypatch.setattr(gpus, "_driver", lambda: ctypes.CDLL(library))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: object())
    found = []
    for slot, host in ("ax", "bx", "ax", "ay"):
        monkeypatch.setenv("SLOT", slot)
        monkeypatch.setenv("NCCL_HOSTID", host)
        found.append(identity(torch.device("cuda:0")))
    assert gpus.count() == 1 and found[0] == found[2] and len(set(found)) == 3


@pytest.mark.parametrize(
    ("build", "driver", "expected"),
    [
        (installed.TorchBuild("12.8", 8, "2.27.3"), "libcuda.so.1", "JAX travel by PyTorch's NCCL"),
        (installed.TorchBuild(), "libcuda.so.1", "JAX pass through the host"),
        (None, "libcuda.so.1", "Install a PyTorch"),
        (None, None, "no CUDA driver"),
    ],
)
def test_the_doctor_says_how_gpu_tensors_travel(build, driver, expected):
    with mock.patch("ctypes.util.find_library", lambda _: driver):
        [finding] = installed.check_gpu_route({"JAX": "0.6"}, build)
    assert expected in str(vars(finding))
    assert not list(installed.check_gpu_route({"PyTorch": "2.4"}, build))


@needs_gpu
def test_on_real_gpus(jobs):
    program = """
        import torch
        import distopt.torch as dist
        from distopt.world import gpus

        dist.init()
        dist.allreduce(torch.ones(1))
        assert not torch.cuda.is_initialized()
        index = torch.ones(1, device="cuda").device.index
        assert index == dist.local_rank() % gpus.count()
        known = getattr(torch.cuda.get_device_properties(index), "uuid", None)
        assert known is None or str(known).replace("-", "") == gpus.uuid_of(index)
    """
    assert jobs.run(program).status == 0
