"""The frameworks that are installed, and what PyTorch has for GPUs."""

import ctypes.util
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import distopt
from distopt.base.errors import DistoptError
from distopt.base.wording import counted
from distopt.cli.findings import Finding, problem, warning
from distopt.cli.library import load_library

PROBE_SECONDS = 90

# The name, the packages that can supply it, and the oldest version that distopt supports.
_FRAMEWORKS = (
    ("PyTorch", ("torch",), (2, 4)),
    ("Lightning", ("lightning",), (2, 2)),
    ("TensorFlow", ("tensorflow", "tensorflow-cpu", "tf-nightly"), (2, 16)),
    ("Keras", ("keras", "keras-nightly"), (3, 5)),
    ("tf_keras", ("tf_keras",), (2, 16)),
    ("JAX", ("jax",), (0, 6)),
)

# In a process of its own, since a broken driver can crash or hang the one that asks.
_PROBE = """
import json, torch, torch.distributed as dist
has_nccl = dist.is_available() and dist.is_nccl_available()
nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else ""
gloo = dist.is_available() and dist.is_gloo_available()
cuda = torch.version.cuda or torch.version.hip or ""
print("\\n" + json.dumps([cuda, torch.cuda.device_count(), nccl, gloo]))
"""


@dataclass(frozen=True)
class TorchBuild:
    cuda: str = ""
    gpus: int = 0
    nccl: str = ""
    gloo: bool = False
    error: str = ""


def framework_versions() -> dict[str, str]:
    """Read from the packages' records, because importing them all would take a minute."""
    versions = {}
    for name, packages, _ in _FRAMEWORKS:
        found = (
            one.version for package in packages for one in metadata.distributions(name=package)
        )
        if version := next(found, None):
            versions[name] = version
    return versions


def probe_torch() -> TorchBuild:
    try:
        result = subprocess.run(
            [sys.executable, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return TorchBuild(error=f"no answer in {PROBE_SECONDS} s")
    if result.returncode:
        last_words = result.stderr.strip().rpartition("\n")[2]
        return TorchBuild(error=last_words or f"exit status {result.returncode}")
    return TorchBuild(*json.loads(result.stdout.splitlines()[-1]))


def check_frameworks(versions: dict[str, str]) -> Iterator[Finding]:
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield Finding("Frameworks", listed or "none; the collectives work on NumPy arrays")
    for name, packages, oldest in _FRAMEWORKS:
        if name in versions and _release(versions[name]) < oldest:
            needed = ".".join(map(str, oldest))
            text = f"{name} {versions[name]} is older than {needed}"
            yield warning("Frameworks", text, f"Run `pip install '{packages[0]}>={needed}'`.")
    if "tf_keras" in versions and "TensorFlow" in versions:
        major, minor = _release(versions["TensorFlow"])
        if _release(versions["tf_keras"]) != (major, minor):
            remedy = f"Run `pip install 'tf_keras=={major}.{minor}.*'`."
            yield warning("Frameworks", "tf_keras was made for another TensorFlow", remedy)


def check_nccl(build: TorchBuild | None, local_size: int) -> Finding:
    if build is None:
        return Finding("NCCL", "none; it comes with PyTorch")
    if build.error:
        remedy = "Install PyTorch again, in the build for this host's driver."
        return problem("NCCL", f"PyTorch does not load: {build.error}", remedy)
    if not build.cuda:
        return Finding("NCCL", "none; PyTorch is built for the CPU")
    text = f"{build.nccl or 'none'}; CUDA {build.cuda}, {counted(build.gpus, 'GPU')}"
    if not build.gpus:
        return warning("NCCL", text, "To use GPUs, check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    if not build.nccl:
        return warning("NCCL", text, "Install a build of PyTorch that has NCCL.")
    if build.gpus < local_size:
        remedy = "NCCL needs a GPU for each rank. Start fewer on a host, or give them more GPUs."
        return warning("NCCL", f"{text} in sight of {local_size} ranks", remedy)
    return Finding("NCCL", text)


def check_gpu_route(versions: dict[str, str], build: TorchBuild | None) -> Iterator[Finding]:
    if not (names := " and ".join(name for name in ("TensorFlow", "JAX") if name in versions)):
        return
    if build and build.nccl and build.gpus:
        yield Finding("GPU tensors", f"those of {names} travel by PyTorch's NCCL")
    elif ctypes.util.find_library("cuda"):
        remedy = "Install a PyTorch that is built for CUDA, and they travel by its NCCL."
        yield warning("GPU tensors", f"those of {names} pass through the host", remedy)
    else:
        yield Finding(
            "GPU tensors", f"no CUDA driver; those of {names} would pass through the host"
        )


def show_build() -> int:
    """`distoptrun --check-build`."""
    versions = framework_versions()
    build = probe_torch() if "PyTorch" in versions else TorchBuild()
    if build.error:
        del versions["PyTorch"]
    try:
        mpi = load_library().name
    except DistoptError:
        mpi = ""
    sections: dict[str, dict[str, str | bool]] = {
        "Frameworks": {name: versions.get(name, "") for name, *_ in _FRAMEWORKS},
        "Controllers": {"MPI": mpi},
        "Tensor Operations": {
            "Shared memory": True,
            "MPI": bool(mpi),
            "NCCL": build.nccl,
            "Gloo": build.gloo,
        },
    }
    print(f"distopt v{distopt.__version__}:")
    for title, parts in sections.items():
        print(f"\nAvailable {title}:")
        for name, found in parts.items():
            detail = f" ({found})" if found and found is not True else ""
            print(f"    [{'X' if found else ' '}] {name}{detail}")
    return 0


def _release(version: str) -> tuple[int, int]:
    major, minor, *_ = *map(int, re.findall(r"\d+", version)), 0, 0
    return major, minor
