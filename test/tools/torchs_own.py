"""Runs the tests that torch ships for any backend, one after another in the same ranks."""

import collections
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

from torch.testing._internal.distributed import distributed_test  # noqa: E402

NOT_APPLICABLE = {}


class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def _barrier(self, *args, **kwargs):
        distopt.barrier()


def run(name):
    case = Case(name)
    case.rank, case.file_name = distopt.rank(), os.path.join(os.environ["TEMP_DIR"], name)
    dist.init_process_group("distopt")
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


counts = collections.Counter()
for name in sys.argv[1:] or unittest.TestLoader().getTestCaseNames(Case):
    if name not in NOT_APPLICABLE:
        import time

        t = time.time()
        distopt.rank() or print("RUN", name, flush=True)
        counts[min(distopt.allgather_object(run(name)))] += 1
        if time.time() - t > 1 and not distopt.rank():
            print("SLOW", name, time.time() - t)
if distopt.rank() == 0:
    print(
        *(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")), sep=", "
    )
