"""The Triton kernel's table and its compiled code, and what needs a real GPU."""

import pytest
import torch

from distopt.torch.fused import AdamMathType, FusedAdamSWA, devices, foreach
from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import settings_of
from fused_support import FORMS, NEEDS_GPU, Run, everything, give_gradients, running_as
from kernel_support import assert_identical


def compile_for(capability, mode, dtypes, scale_on_device):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    from distopt.torch.fused.triton_kernel import adam_swa

    constants = {"mode": int(mode), "aligned": True}
    for name, dtype in zip(["master", "gradient", "copy", "average"], dtypes, strict=True):
        constants[name] = dtype and getattr(tl, dtype)
    if not scale_on_device:
        constants["device_scale"] = None
    signature = {"table": "*i64", "lines": "i32", "device_scale": "*fp64"}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(adam_swa, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, {"enable_fp_fusion": False}).asm


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("mode", "dtypes", "scale_on_device"),
    [
        (AdamMathType.PyTorchAdam, ("float32", "bfloat16", "bfloat16", "float32"), True),
        (AdamMathType.ApexAdamW, ("float64", "float16", "float16", "bfloat16"), False),
        (AdamMathType.ApexAdam, ("bfloat16", "float64", None, None), True),
        (AdamMathType.ApexAdam, ("float16", None, None, "float64"), False),
    ],
)
def test_the_kernel_compiles(capability, mode, dtypes, scale_on_device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = compile_for(capability, mode, dtypes, scale_on_device)
    assert code["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in code["ptx"]
    assert "ld.global.v4" in code["ptx"]
    assert not any(loose in code["ptx"] for loose in ("approx", "div.full", "fma.", ".ftz"))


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


@NEEDS_GPU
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


@NEEDS_GPU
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
