"""Scripts that were written for Horovod, started as their users would start them."""

import runpy
import sys
from pathlib import Path

import pytest

from distopt.horovod.finder import Finder, is_horovod

RUN = Path(__file__).with_name("horovod_scripts") / "run.py"

TORCH_FLAGS = [
    "",
    "--fp16-allreduce --gradient-predivide-factor 2 --batches-per-allreduce 2",
    "--use-mixed-precision",
    "--use-adasum --fp16-allreduce",
    "--uneven",
]
TORCH = [f"torch_classifier.py {flags}" for flags in TORCH_FLAGS]
TENSORFLOW = ["tensorflow_tape.py", "keras_fit.py"]


def pytest_generate_tests(metafunc):
    """Nearly all of a job's time is the import of its framework, and TensorFlow's is long."""
    if "commands" in metafunc.fixturenames:
        jobs = {"torch": TORCH} | (
            {"tensorflow": TENSORFLOW} if metafunc.config.option.full else {}
        )
        metafunc.parametrize("commands", jobs.values(), ids=jobs)


def test_in_a_job_of_their_own(jobs, commands):
    outcome = jobs.run(Path("-m"), args=["distopt.horovod", RUN, *commands], timeout=240)
    assert outcome.status == 0


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"}, timeout=240)
def test_where_tensorflow_is_loaded_already(tmp_path):
    """Other tests share these ranks, so the shim goes again afterwards."""
    sys.meta_path.insert(0, finder := Finder())
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.syspath_prepend(RUN.parent)
            patch.setattr(sys, "argv", [str(RUN), *TENSORFLOW])
            runpy.run_path(str(RUN), run_name="__main__")
    finally:
        sys.meta_path.remove(finder)
        for name in list(filter(is_horovod, sys.modules)):
            del sys.modules[name]
