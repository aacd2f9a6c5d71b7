"""On a GPU, the number of kernels in a step does not grow with the parameters."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import distopt.torch as dist
from devices import Launches, as_on_a_device, on_each_device, traffic, use_device
from distopt.torch.gradients import bucketed
from distopt.world.lifecycle import current_world
from twins import assert_equal_models, batch, layers, mean_loss, overlapping


class Squash(dist.Clip):
    def apply(self, gradients):
        gradients.map(torch.tanh)


CLIPS = {
    "norm": dist.ClipNorm(0.01),
    "greatest": dist.ClipNorm(0.01, math.inf),
    "third power": dist.ClipNorm(0.01, 3),
    "value": dist.ClipValue(0.01),
    "adaptive": dist.ClipAdaptive(),
    "own": Squash(),
}


def train(model, device, steps=4, **options):
    """Returns the launches of the last `step()`."""
    plain = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    optimizer = dist.DistributedOptimizer(plain, model, loss_scale=1024.0, **options)
    for step in range(steps):
        optimizer.zero_grad()
        optimizer.backward(mean_loss(model, batch(step, dist.rank()).to(device)), 4)
        with Launches() as launches:
            optimizer.step()
    return launches.names


@on_each_device(2)
@pytest.mark.parametrize("shard", [False, True])
def test_a_deeper_model_takes_no_more_launches_and_gets_the_same_update(device, shard):
    use_device(device)
    for name, clip in CLIPS.items():
        counted = []
        for depth in (4, 12):
            on_host, model = layers(depth), layers(depth).to(device)
            train(on_host, "cpu", clip=clip, shard=shard)
            with as_on_a_device():
                counted.append(train(model, device, clip=clip, shard=shard))
            assert_equal_models(model.cpu(), on_host)
        assert counted[0] == counted[1], name


@on_each_device(2)
def test_clips_on_mixed_dtypes_and_shapes(device):
    use_device(device)
    torch.manual_seed(0)
    shapes = [(3, 2, 2), (5, 4), (4,), (), (1, 4), (0, 4), (2, 0)]
    dtypes = [torch.float32, torch.float64, torch.bfloat16]
    start = nn.ParameterList(torch.randn(s).to(dtype) for s in shapes for dtype in dtypes)

    def updated(params, clip):
        optimizer = dist.DistributedOptimizer(torch.optim.SGD(params, 1.0), params, clip=clip)
        sum((param.float() * (dist.rank() + 1)).sin().sum() for param in params).backward()
        with Launches():
            optimizer.step()
        return [param.grad.cpu() for param in params]

    for clip in CLIPS.values():
        expected = updated(copy.deepcopy(start), clip)
        with as_on_a_device():
            assert_close(updated(copy.deepcopy(start).to(device), clip), expected)


@on_each_device(2)
def test_sync_batch_norm_has_one_collective_each_way_and_two_passes_over_the_input(device):
    use_device(device)
    layer = dist.SyncBatchNorm(3).to(device)
    values = torch.randn(8, 3, 50, device=device).bfloat16().requires_grad_()
    upstream, saved = torch.ones_like(values), []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with as_on_a_device(), traffic() as sent, Launches(least_elements=values.numel()) as launches:
        with keeping:
            output = layer(values)
        assert len(sent) == 1
        torch.autograd.grad(output, [values, *layer.parameters()], upstream)
    assert len(sent) == 2
    assert launches.names == [
        "batch_norm_update_stats",
        "native_batch_norm",
        "native_batch_norm_backward",
        "batch_norm_backward_elemt",
    ]
    assert sum(each.nbytes for each in saved) < 1.1 * values.nbytes


@on_each_device(2)
def test_buckets_leave_while_a_compiled_backward_pass_runs(device):
    use_device(device)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6))).to(device)
    reference, events = copy.deepcopy(model), []
    with overlapping(2 << 20):
        optimizer = dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    plain = torch.optim.SGD(reference.parameters(), 0.1)

    def noting(graph, _):
        def run(inputs):
            events.append(len(bucketed.count_unfinished(current_world())))
            return graph(*inputs)

        run._boxed_call = True
        return run

    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=noting)
    compiled = torch.compile(model, backend=backend)
    for _ in range(3):
        events.clear()
        inputs = torch.randn(2, 4, 512).to(device)
        compiled(inputs[dist.rank()]).square().mean().backward()
        reference(inputs).square().mean().backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
    assert len(events) > 2 and events[0] == 0 and events[-1] == 1
    assert_equal_models(model, reference)
