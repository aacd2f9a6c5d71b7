"""Training through torch.distributed, against one process on the whole batch."""

import contextlib
from unittest import mock

import pytest
import torch

import distopt.torch as dist
from devices import on_each_device, on_gloo, restart, traffic, use_device
from distopt.torch.distributed import connecting
from gpu_marks import NEEDS_GPU, needs_gpu
from sharded import adamw, state_elements
from twins import (
    Twins,
    assert_equal_models,
    assert_same_on_all_ranks,
    batch,
    layers,
    mean_loss,
    mlp,
    overlapping,
)


def train(twins, device, steps):
    def loss_of(model, rank):
        return mean_loss(model, batch(twins.steps, rank).to(device))

    for _ in range(steps):
        twins.zero_grad()
        twins.backward(loss_of)
        twins.step()


@on_each_device(3)
def test_gradients_travel_in_one_bucket(device):
    use_device(device)
    twins = Twins(mlp().to(device))
    train(twins, device, steps=2)
    with traffic() as sent:
        train(twins, device, steps=1)
    assert sent == [("sum", sum(param.nbytes for param in twins.model.parameters()))]
    twins.check()


@on_gloo(2)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def test_ranks_that_share_a_gpu_train_through_the_host(device):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(connecting.gpus, "identity", lambda _: "one GPU"))
        if device == "cpu":
            stack.enter_context(
                mock.patch.object(connecting, "find_obstacle", lambda *_: "they share.")
            )
        stack.enter_context(overlapping())
        sent = stack.enter_context(traffic())
        for shard in (False, True):
            twins = Twins(mlp().to(device), shard=shard)
            train(twins, device, steps=4)
            twins.check()
    assert {name for name, _ in sent} == {"host"}


@on_each_device(4)
def test_sharded_steps_reduce_to_the_owners_also_in_a_process_set(device):
    """Rank 0 is left out. Three ranks share two tensors, so one owns nothing."""
    use_device(device)
    members = dist.add_process_set([1, 2, 3])
    if not members.included():
        return
    model, reference = mlp()[:1].to(device), mlp()[:1].to(device)
    options = {"shard": True, "clip": dist.ClipNorm(0.1), "process_set": members}
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), **options)
    plain = adamw(reference.parameters())
    for step in range(3):
        optimizer.zero_grad()
        plain.zero_grad()
        batches = {rank: batch(step, rank).to(device) for rank in members.ranks}
        mean_loss(model, batches[dist.rank()]).backward()
        mean_loss(reference, torch.cat(list(batches.values()))).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        plain.step()
        with traffic() as sent:
            optimizer.step()
    routes = ["alltoall", "allgather", "broadcast", "broadcast"]
    assert [name for name, _ in sent] == routes
    assert state_elements(optimizer) == [2 * 48, 2 * 8, 0][members.rank()]
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


@on_each_device(3)
def test_a_sharded_step_is_a_reduce_scatter_and_an_allgather_for_each_bucket(device):
    use_device(device)
    for threshold, depth, buckets in [("", 6, 1), ("", 30, 1), (str(3 * 5 * 288), 30, 3)]:
        restart(fusion_threshold=threshold)
        twins = Twins(layers(depth).to(device), adamw, shard=True)
        train(twins, device, steps=2)
        with traffic() as sent:
            train(twins, device, steps=1)
        assert [name for name, _ in sent] == ["alltoall"] * buckets + ["allgather"] * buckets
        twins.check()


@on_each_device(2)
@pytest.mark.parametrize("scaler", ["loss_scale", "GradScaler"])
def test_mixed_precision_skips_an_overflow_on_one_rank(device, scaler):
    use_device(device)
    model, reference = (mlp(dtype=torch.float32).to(device) for _ in range(2))
    theirs = torch.amp.GradScaler(device, 256.0, enabled=scaler == "GradScaler")
    options = {"attach": [theirs]} if theirs.is_enabled() else {"loss_scale": 256.0}
    optimizer = dist.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.1), model, **options
    )
    plain = torch.optim.SGD(reference.parameters(), 0.1)

    def loss_of(model, step, rank):
        with torch.autocast(device, torch.float16):
            return mean_loss(model, batch(step, rank, dtype=torch.float32).to(device))

    for step in range(4):
        optimizer.zero_grad()
        loss = loss_of(model, step, dist.rank()) * (1e6 if (step, dist.rank()) == (1, 1) else 1)
        if theirs.is_enabled():
            theirs.scale(loss).backward()
        else:
            optimizer.backward(loss)
        theirs.step(optimizer)
        theirs.update()
        if step != 1:
            plain.zero_grad()
            for rank in range(2):
                (loss_of(reference, step, rank) * 256).backward()
            torch._foreach_div_([param.grad for param in reference.parameters()], 512)
            plain.step()
    assert_equal_models(model, reference)


@on_each_device(3)
def test_while_a_rank_has_joined_the_host_carries_the_tensors(device):
    use_device(device)
    rank, own = dist.rank(), torch.ones(2, device=device)
    with traffic() as sent:
        if rank:
            assert dist.allreduce(own, op=dist.Sum).tolist() == [2, 2]
            handle = dist.allreduce_async(3 * own, name="not awaited before the join")
            rows = dist.sparse_allreduce_async(own.to_sparse(), "rows", dist.Sum)()
            assert rows.to_dense().tolist() == [2, 2]
        dist.join()
        assert not rank or dist.synchronize(handle).tolist() == [2, 2]
        assert dist.allreduce(own, op=dist.Sum).tolist() == [3, 3]
    assert [name for name, _ in sent] == ["host"] * 3 * bool(rank) + ["sum"]


@on_gloo(2)
@needs_gpu
@pytest.mark.parametrize("shard", [False, True])
def test_a_step_never_makes_the_host_wait_for_the_gpu(shard):
    use_device("cuda")
    model, inputs = mlp().cuda(), batch(dist.rank()).cuda()
    optimizer = dist.DistributedOptimizer(
        adamw(model.parameters()), clip=dist.ClipNorm(1), shard=shard
    )
    try:
        for step in range(4):
            torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
            optimizer.zero_grad()
            mean_loss(model, inputs).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_on_all_ranks(model.parameters())


@on_gloo(2)
@needs_gpu
def test_transfers_keep_their_place_on_a_busy_stream():
    use_device("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(3):
            values = torch.zeros(1 << 22, device="cuda")
            torch.cuda._sleep(10**8)
            handle = dist.allgather_async(values.add_(step + 1))
            del values
            # This would get the freed memory.
            torch.full((1 << 22,), -1.0, device="cuda")
            assert (dist.synchronize(handle) == step + 1).all()
