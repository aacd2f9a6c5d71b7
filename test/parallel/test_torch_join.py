"""Ranks that run out of batches call join(), and all end where one process would."""

import contextlib
import copy
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, SequentialLR, StepLR

import distopt.torch as dist
from distopt.training import catch_up
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp, overlapping


def adam(params):
    return torch.optim.Adam(params, lr=0.01)


def run_epoch(twins, batches, loss_of=None, weight_of=None, clip=torch.inf):
    """`batches` has each rank's number of them."""
    loss_of, first = loss_of or twins.loss, twins.steps
    for step in range(max(batches)):
        twins.steps = first + step
        active = [rank for rank in range(dist.size()) if step < batches[rank]]
        weights = {rank: weight_of(rank) if weight_of else 1 for rank in active}
        twins.plain.zero_grad()
        total = sum(loss_of(twins.reference, rank) * weights[rank] for rank in active)
        (total / sum(weights.values())).backward()
        if clip < torch.inf:
            nn.utils.clip_grad_norm_(twins.reference.parameters(), clip)
        twins.plain.step()
        if dist.rank() in active:
            twins.optimizer.zero_grad()
            loss = loss_of(twins.model, dist.rank())
            twins.optimizer.backward(loss, weights[dist.rank()]) if weight_of else loss.backward()
            twins.optimizer.step()
    twins.steps += 1
    assert batches[dist.join()] == max(batches)
    twins.check()


EPOCHS = {2: [(0, 3), (5, 2), (2, 2), (3, 4)], 3: [(0, 3, 1), (5, 2, 5), (2, 2, 2), (3, 4, 1)]}


@pytest.mark.ranks(2, 3, transports=["auto", "torch"])
@pytest.mark.parametrize("overlaps", [False, True])
def test_the_active_ranks_are_averaged_and_the_others_catch_up(overlaps):
    with overlapping() if overlaps else contextlib.nullcontext():
        twins = Twins(nn.ModuleList([mlp(0), mlp(1), mlp(2)]), adam)
    for batches in EPOCHS[dist.size()]:
        run_epoch(
            twins,
            batches,
            lambda nets, rank: sum(
                twins.loss(n, rank) for n in nets[: 1 + (rank + twins.steps) % 2]
            ),
        )


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("overlaps", [False, True])
def test_weights_a_clip_and_a_loss_scale(overlaps):
    scale = dist.LossScale(4.0, growth_interval=2)
    with overlapping() if overlaps else contextlib.nullcontext():
        twins = Twins(make=adam, clip=dist.ClipNorm(0.1), loss_scale=scale)
    for batches in EPOCHS[dist.size()]:
        run_epoch(twins, batches, weight_of=lambda rank: 1 + rank * twins.steps, clip=0.1)
        assert twins.optimizer.loss_scale == 4 * 2 ** (twins.steps // 2)


@pytest.mark.ranks(3)
def test_sparse_gradients():
    torch.manual_seed(0)
    table = nn.Embedding(9, 2, sparse=True).double()
    twins = Twins(table, lambda params: torch.optim.SparseAdam(list(params), lr=0.1))
    for batches in EPOCHS[3][:2]:
        run_epoch(twins, batches, lambda t, r: t(torch.tensor([r, twins.steps])).sin().sum())


@pytest.mark.ranks(3)
def test_several_optimizers_of_which_one_is_a_copy_and_one_has_a_set():
    pair = dist.add_process_set([0, 2])
    first, copied, paired = Twins(make=adam), Twins(make=adam), Twins(make=adam, process_set=pair)
    copied.model, copied.optimizer = copy.deepcopy((copied.model, copied.optimizer))
    teams = {first: [1, 2], copied: [1, 2], paired: [1] if dist.rank() == 1 else [2]}
    for _ in range(2):
        if dist.rank():
            sum(twins.loss(twins.model, dist.rank()) for twins in teams).backward()
        for twins, team in teams.items():
            (sum(twins.loss(twins.reference, rank) for rank in team) / len(team)).backward()
            twins.step() if dist.rank() else twins.plain.step()
            twins.steps += not dist.rank()
            twins.zero_grad()
    dist.join()
    torch.testing.assert_close(paired.model.state_dict(), paired.reference.state_dict())
    first.train(1)
    copied.train(1)


@pytest.mark.ranks(2, 3, transports=["auto", "torch"])
def test_buckets_that_a_rank_has_sent_before_it_joins_do_not_count():
    with overlapping():
        twins = Twins(make=adam)
    for _ in range(2):
        twins.zero_grad()
        twins.weighted_backward(lambda rank: [4])
        twins.step()
    for batches in [(0, 2, 2), (0, 0, 0)]:
        twins.zero_grad()
        if dist.rank() == 0:
            twins.optimizer.backward(twins.loss(twins.model, 7), weight=4)
            twins.optimizer.zero_grad()
        run_epoch(twins, batches, weight_of=lambda rank: 4)
    twins.train(2)


@pytest.mark.ranks(2)
def test_a_closure_gets_the_loss_of_the_active_ranks_and_adasum_works():
    twins, model = Twins(), mlp()
    adasum = dist.DistributedOptimizer(adam(model.parameters()), op=dist.Adasum)
    loss = twins.loss(twins.model, 1)
    if dist.rank() == 1:
        assert twins.optimizer.step(lambda: (loss.backward(), loss)[1]) == loss
        mean_loss(model, batch(0)).backward()
        adasum.step()
    dist.join()
    expected = mlp()
    mean_loss(expected, batch(0)).backward()
    adam(expected.parameters()).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert_same_on_all_ranks(twins.model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["scheduler", "scaler"])
def test_what_is_not_attached_falls_behind_and_the_error_says_so(kind):
    twins = Twins()
    scheduler = LambdaLR(twins.optimizer, lambda step: 1 / (1 + step * (kind == "scheduler")))
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1, enabled=kind == "scaler")

    def train(steps):
        for _ in range(steps):
            twins.optimizer.zero_grad()
            scaler.scale(twins.loss(twins.model, dist.rank())).backward()
            scaler.step(twins.optimizer)
            scaler.update()
            scheduler.step()

    train(1 + dist.rank())
    dist.join()
    with pytest.raises(dist.MismatchError, match=rf"optimizer.attach\({kind}\)"):
        train(2)
    assert_same_on_all_ranks(twins.model.parameters())


@pytest.mark.ranks(2)
def test_schedulers_and_a_grad_scaler_catch_up():
    def schedule(optimizer):
        parts = [LambdaLR(optimizer, lambda step, n=n: n / (3 + step)) for n in (1, 2)]
        return [SequentialLR(optimizer, parts, [3]), StepLR(optimizer, 5, 0.5)]

    with overlapping():
        twins = Twins()
    own, plain = schedule(twins.optimizer), schedule(twins.plain)
    scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
    twins.optimizer.attach(own, scaler)

    def step(loss):
        twins.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(twins.optimizer)
        scaler.update()

    for batches in EPOCHS[2]:
        for index in range(max(batches)):
            active = [rank for rank in range(2) if index < batches[rank]]
            twins.plain.zero_grad()
            (sum(twins.loss(twins.reference, rank) for rank in active) / len(active)).backward()
            twins.plain.step()
            if dist.rank() in active:
                step(twins.loss(twins.model, dist.rank()))
            for scheduler in plain + own * (dist.rank() in active):
                scheduler.step()
            twins.steps += 1
        dist.join()
        twins.check()
        assert scaler.get_scale() == 4 * 2 ** (twins.steps // 3)
    if dist.rank():  # a step that is skipped
        step(twins.loss(twins.model, 1) * torch.inf)
    dist.join()
    assert scaler.get_scale() == 2 * 2 ** (twins.steps // 3)


@pytest.mark.ranks(2)
def test_a_scheduler_of_the_scripts_own_catches_up_in_all_its_plain_data():
    class Phases(LRScheduler):
        def get_lr(self):
            step = self.last_epoch
            self.data = (np.int64(step), {"phase": "decay" if step else "warm-up"})
            self.history = [np.float32(0.5)] * (2 - step)
            return [0.1]

    twins = Twins()
    scheduler = Phases(twins.optimizer)
    twins.optimizer.attach(scheduler)
    for _ in range(2 * dist.rank()):
        twins.backward()
        twins.step()
        scheduler.step()
    dist.join()
    assert (scheduler.data, scheduler.history) == ((2, {"phase": "decay"}), [])


@pytest.mark.ranks(2)
def test_a_dropped_optimizer_may_be_collected_at_any_point_of_join():
    def collecting(collective):
        return lambda *args: (gc.collect(), collective(*args))[1]

    twins = Twins()
    if dist.rank():
        twins.backward()
        twins.step()
    twins.cycle = twins
    del twins
    with mock.patch.object(catch_up, "allgather_object", collecting(dist.allgather_object)):
        assert dist.join() == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("key", ["lr", "momentum"])
def test_a_schedule_by_the_scripts_own_count_is_noticed(key):
    twins = Twins()

    def train(steps):
        for _ in range(steps):
            twins.optimizer.param_groups[0][key] = 0.1 / (1 + twins.steps)
            twins.zero_grad()
            twins.backward()
            twins.step()

    train(1 + dist.rank())
    dist.join()
    with pytest.raises(dist.MismatchError, match=rf"{key} of .* 0.05 on rank 0.* in join\(\)"):
        train(1)
    assert_same_on_all_ranks(twins.model.parameters())


@pytest.mark.ranks(2)
def test_shards_are_refused_until_their_optimizer_is_dropped():
    twins = Twins(shard=True)
    twins.train(1)
    with pytest.raises(dist.DistoptError, match=r"join\(\) cannot be used with shard=True"):
        dist.join()
    twins.train(1)
    del twins
    dist.join()


@pytest.mark.ranks(2)
def test_two_copied_optimizers_catch_up_on_a_rank_that_never_used_them():
    models = [nn.Linear(1, width) for width in (1, 2)]
    pairs = [(m, dist.DistributedOptimizer(adam(m.parameters()), m)) for m in models]
    copies = copy.deepcopy(pairs)
    for model, optimizer in copies * dist.rank():
        model(torch.ones(1)).sum().backward()
        optimizer.step()
    dist.join()
    for (model, _), original in zip(copies, models, strict=True):
        assert_same_on_all_ranks(model.parameters())
        assert not torch.equal(model.bias, original.bias)
