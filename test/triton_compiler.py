"""Compiles the Triton kernel ahead of time, with any version of Triton and with no GPU or torch."""

import importlib.util
import inspect
from pathlib import Path

# The mode; the dtypes of master, gradient, copy and average; whether the scale is on the device.
VARIANTS = [
    (2, ("float32", "bfloat16", "bfloat16", "float32"), True),
    (1, ("float64", "float16", "float16", "bfloat16"), False),
    (0, ("bfloat16", "float64", None, None), True),
    (0, ("float16", None, None, "float64"), False),
]


def check_compiles(capability, mode, dtypes, scale_on_device):
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    path = Path(__file__).parents[1] / "distopt/torch/fused/triton_kernel.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    constants = {"mode": mode, "aligned": True}
    for name, dtype in zip(["master", "gradient", "copy", "average"], dtypes, strict=True):
        constants[name] = dtype and getattr(tl, dtype)
    signature = {"table": "*i64", "lines": "i32", "device_scale": "*fp64"}
    if not scale_on_device:
        constants["device_scale"] = None
        del signature["device_scale"]
    if "constexprs" in inspect.signature(ASTSource).parameters:  # from 3.3 on
        signature |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(module.adam_swa, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    code = triton.compile(source, target, {"enable_fp_fusion": False}).asm
    assert code["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{capability}" in code["ptx"]
    assert "ld.global.v4" in code["ptx"]
    assert not any(loose in code["ptx"] for loose in ("approx", "div.full", "fma.", ".ftz"))


if __name__ == "__main__":
    for capability in (80, 90):
        for variant in VARIANTS:
            check_compiles(capability, *variant)
    print("The kernel compiles.")
