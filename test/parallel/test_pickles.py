"""Pickles name only public modules, and those that the first release wrote still load."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import distopt
import distopt.torch as dist

PUBLIC_MODULES = {"distopt", "distopt.torch"}
# What `public_objects()` gave in the first release, on rank 0 of 2.
SAVED = Path(__file__).parents[1] / "data/public_objects_1.pickle"


def public_objects():
    plan = dist.plan_batches(8, 2)
    mean = dist.WeightedMean()
    mean.add({"loss": 2.0}, 3)
    params, averages = [torch.ones(2, requires_grad=True)], [torch.ones(2)]
    return [
        dist.ClipNorm(2.0),
        dist.ClipValue(0.5),
        dist.ClipAdaptive(0.1),
        dist.LossScale(8.0),
        dist.Sum,
        plan,
        dist.BatchSampler(range(20), plan, seed=3),
        mean,
        dist.global_process_set,
        dist.add_process_set([0]),
        dist.ProcessSet([1]),
        dist.DistoptError("one"),
        dist.MismatchError("two"),
        dist.StallError("three"),
        dist.AdamMathType.ApexAdamW,
        dist.FusedAdamSWA(params, params, averages, 0.9),
        dist.SyncBatchNorm(3),
        distopt.Compression.fp16,
        dist.Compression.bf16,
        dist.Compression.none,
    ]


def modules_in(value):
    """Protocol 3 is the last in which each name stands beside its module."""
    operations = pickletools.genops(pickle.dumps(value, 3))
    named = {argument.split()[0] for code, argument, _ in operations if code.name == "GLOBAL"}
    return {module for module in named if module.startswith("distopt")}


@pytest.mark.ranks(2)
def test_pickles_name_public_modules_and_former_ones_load():
    objects = public_objects()
    for each in objects:
        assert modules_in(each) and modules_in(each) <= PUBLIC_MODULES, each
    for data in (pickle.dumps(objects), SAVED.read_bytes()):
        loaded = pickle.loads(data)
        assert list(map(type, loaded)) == list(map(type, objects))
        assert list(map(repr, loaded[:6] + loaded[8:])) == list(
            map(repr, objects[:6] + objects[8:])
        )
        assert loaded[6].state_dict() == objects[6].state_dict()
        assert loaded[7].compute() == {"loss": 2.0}


@pytest.mark.ranks(1)
def test_a_pickled_optimizer_names_public_modules():
    for options in {"loss_scale": "dynamic"}, {"loss_scale": 4, "clip": dist.ClipNorm(1.0)}, {}:
        optimizer = dist.DistributedOptimizer(
            torch.optim.Adam([torch.ones(2, requires_grad=True)]),
            compression=dist.Compression.bf16,
            **options,
        )
        assert modules_in(optimizer) == PUBLIC_MODULES
        assert pickle.loads(pickle.dumps(optimizer)).loss_scale == optimizer.loss_scale
