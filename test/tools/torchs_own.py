"""Runs the tests that torch ships for any backend, one after another in the same ranks."""

import collections
import contextlib
import os
import sys
import tempfile
import traceback
import unittest

import torch.distributed as dist

import distopt.torch

distopt.torch.init()
folder = tempfile.TemporaryDirectory()
os.environ |= {
    "BACKEND": "distopt",
    "WORLD_SIZE": str(distopt.size()),
    "TEMP_DIR": distopt.broadcast_object(folder.name),
}

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

for feature in ("ddp", "subgroup"):
    DistTestCases.backend_feature[feature].add("distopt")
DistTestCases.skip_collective["sendrecv anysource"].add("distopt")

from torch.testing._internal.common_utils import set_rng_seed  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

os.makedirs(os.path.join(os.environ["TEMP_DIR"], "test_dir"), exist_ok=True)


class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def _barrier(self, *args, **kwargs):
        distopt.barrier()


def run(name):
    case = Case(name)
    # These choose the CPU by the backend's name.
    distributed_test.BACKEND = "gloo" if "accumulate_gradients_no_sync" in name else "distopt"
    is_for_others = getattr(getattr(case, name), "__unittest_skip__", False)
    if is_for_others and distributed_test.BACKEND == "distopt":
        return "skipped"
    case.rank, case.file_name = distopt.rank(), os.path.join(os.environ["TEMP_DIR"], name)
    dist.init_process_group("distopt")
    set_rng_seed()
    try:
        getattr(case, name)()
    except (unittest.SkipTest, SystemExit):  # for want of GPUs, or as it is about another backend
        return "skipped"
    except Exception:
        print(name, traceback.format_exc())
        return "failed"
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return "passed"


def agree_on(outcome):
    while True:
        with contextlib.suppress(distopt.MismatchError):  # which frees those that are still in it
            return min(distopt.allgather_object(outcome))


names = sys.argv[1:] or unittest.TestLoader().getTestCaseNames(Case)
counts = collections.Counter(agree_on(run(name)) for name in names)
if distopt.rank() == 0:
    print(
        *(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")), sep=", "
    )
