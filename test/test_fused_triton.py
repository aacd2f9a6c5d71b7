"""The Triton kernel's table and its compiled code, and what needs a real GPU."""

import itertools
from unittest import mock

import pytest
import torch

from distopt.torch.fused import FusedAdamSWA, devices, foreach
from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import settings_of
from fused_support import FORMS, Run, everything, give_gradients, interpreted_kernel, running_as
from gpu_marks import needs_gpu
from kernel_support import assert_identical
from triton_compiler import VARIANTS, check_compiles


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernel_compiles(capability, variant, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    check_compiles(capability, *variant)


@pytest.mark.parametrize("launches_that_work", [0, 1])
def test_where_triton_fails_foreach_does_the_rest_once(launches_that_work, monkeypatch, caplog):
    from distopt.torch.fused import cuda

    kernel, launches = interpreted_kernel(), itertools.count()

    def launch(grid):
        if next(launches) == launches_that_work:
            raise RuntimeError("Failed to find C compiler.")
        return kernel.adam_swa[grid]

    failing = mock.MagicMock(BLOCK=kernel.BLOCK)
    failing.adam_swa.__getitem__.side_effect = launch
    expected = Run().step(0, absent=[1])
    monkeypatch.setattr(cuda, "triton_kernel", failing)
    monkeypatch.setattr(devices, "_has_triton", lambda _: True)
    monkeypatch.setattr(devices, "_triton_has_failed", False)
    monkeypatch.setattr(devices.logger, "propagate", True)
    update_for = devices.update_for
    monkeypatch.setattr(devices, "update_for", lambda _: update_for(torch.device("cuda")))
    run = Run().step(0, absent=[1])
    torch.testing.assert_close(everything(run.optimizer), everything(expected.optimizer))
    run.step(1)
    assert next(launches) == launches_that_work + 1 and caplog.text.count("C compiler") == 1


@pytest.mark.parametrize("form", FORMS[2:])
def test_each_block_finds_its_tensor_and_stays_inside_it(form):
    sizes = [1, 1024, 0, 2049, 7, 1023, 1025, 3]

    def result(form):
        with running_as(form) as device:
            memory = torch.ones(3, len(sizes), 2064, device=device)
            lists = [[row[:size] for row, size in zip(rows, sizes, strict=True)] for rows in memory]
            groups = [{"params": master, "lr": i + 1} for i, master in enumerate(lists[0])]
            give_gradients(lists[1], 0)
            FusedAdamSWA(groups, *lists[1:], 0.9).step()
        return memory.cpu()

    assert_identical(result(form), result("cpu"))


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_scale_that_stays_a_tensor(form):
    """The optimizer reads a CPU tensor's value itself, so this gives the rows directly."""

    def result(make_scale):
        with running_as(form) as device:
            master, gradient, first, second = tensors = torch.ones(4, 9, device=device)
            settings = settings_of(Run().optimizer.param_groups[0])
            row = Row(settings, master, gradient, first, second, None, None)
            devices.update_for(master.device)([row], make_scale(device))
        return tensors

    assert_identical(
        result(lambda device: torch.tensor(0.25, device=device)), result(lambda _: 0.25)
    )


def test_other_devices_use_foreach():
    assert devices.update_for(torch.device("mps")) is foreach.update


@needs_gpu
def test_a_step_never_waits_for_the_gpu():
    run = Run(device="cuda")
    give_gradients(run.computes, 0, absent=[1])
    scales = [None, 0.5, torch.tensor(0.5), torch.tensor([0.5], device="cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for scale in scales:
            run.optimizer.step(grad_clip_scale=scale)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_cpu = Run()
    for scale in (1, 0.5, 0.5, 0.5):
        on_cpu.step(0, absent=[1], grad_clip_scale=scale)
    assert_identical(everything(run.optimizer), everything(on_cpu.optimizer))
    assert devices.update_for(torch.device("cuda", 0)) is devices.by_triton


@needs_gpu
def test_parameters_on_the_cpu_and_a_gpu_together():
    on_cpu, on_gpu = Run(), Run(device="cuda")
    lists = (a + b for a, b in zip(on_cpu.lists(), on_gpu.lists(), strict=True))
    optimizer = FusedAdamSWA(*lists, 0.9, lr=0.01)
    for run in (on_cpu, on_gpu):
        give_gradients(run.computes, 0)
    optimizer.step()
    expected = Run().step(0).lists()
    for run in (on_cpu, on_gpu):
        assert_identical([[t.cpu() for t in tensors] for tensors in run.lists()], expected)
