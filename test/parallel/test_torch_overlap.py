"""Buckets that leave during backward change when gradients travel, and never what arrives."""

import contextlib
import gc
import os
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt.torch as dist
from distopt.torch.gradients import bucketed
from distopt.torch.gradients.allreduce import Allreduce
from distopt.world.lifecycle import current_world
from twins import Twins, assert_same_on_all_ranks, batch, layers, mlp, overlapped

everywhere = pytest.mark.ranks(2, 3, transports=["auto", "torch"])


def under_way():
    return sum(bucketed.count_unfinished(current_world()).values())


def sent_before(param):
    """A list that gets the number of buckets under way whenever the gradient is about to arrive."""
    counts = []
    param.register_hook(lambda _: counts.append(under_way()))
    return counts


@contextlib.contextmanager
def sent_afterwards():
    """Collects the labels of the gradients that go through the ordinary exchange."""
    labels, original = [], Allreduce.try_directly

    def spy(self, *args):
        labels.extend(n for n, g in zip(self.labels, self.gradients, strict=True) if g is not None)
        return original(self, *args)

    with mock.patch.object(Allreduce, "try_directly", spy):
        yield labels


def buckets_of(twins):
    names = {param: name for name, param in twins.model.named_parameters()}
    buckets = twins.optimizer._distopt.exchange.overlap.buckets
    return [sorted(names[param] for param in bucket.params) for bucket in buckets]


def fail_before(layer, twins, backward=torch.Tensor.backward):
    hidden = twins.model[:layer](batch(0))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(twins.model[layer:](hidden).sum())


@everywhere
@pytest.mark.parametrize("passes", [1, 2])
def test_buckets_leave_during_the_last_pass(passes):
    twins = overlapped(backward_passes_per_step=passes)
    counts = sent_before(twins.model[0][0].bias)
    for step in range(3):
        twins.zero_grad(set_to_none=step < 2)
        with sent_afterwards() as late:
            with twins.optimizer.no_sync():
                twins.backward(number=7)
            for number in range(passes):
                twins.backward(number=number)
        assert counts[-passes - 1 :] == [0] * passes + [3 if step else 0]
        assert bool(late) == (step == 0) and under_way() == 0
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks(2, transports=["auto", "mpi", "torch"])
def test_where_it_is_on():
    by_torch = os.environ["DISTOPT_TRANSPORT"] == "torch"
    for settings, options, expected in [
        (["auto"] * 2, {}, by_torch),
        (["on"] * 2, {}, True),
        (["off"] * 2, {}, False),
        (["on", "off"], {}, False),
        (["on"] * 2, {"shard": True}, not by_torch),
        (["on"] * 2, {"compression": Unchanged}, False),
    ]:
        with mock.patch.dict(os.environ, DISTOPT_OVERLAP=settings[dist.rank()]):
            twins = Twins(**options)
        twins.train()
        assert bool(buckets_of(twins)) == expected


class Unchanged:
    compress = staticmethod(lambda tensor: (tensor, None))
    decompress = staticmethod(lambda tensor, _: tensor)


@pytest.mark.ranks(2)
def test_what_sizes_the_buckets():
    def sizes(**options):
        twins = overlapped(**options)
        twins.train(2)
        return list(map(len, buckets_of(twins)))

    assert sizes(bucket_bytes=0) == [1] * 8
    assert sizes(bucket_bytes=600) == [4, 4]
    assert sizes(bucket_bytes=300 + 300 * dist.rank()) == [4, 4]
    assert sizes(bucket_bytes=1 << 20) == [8]
    assert sizes(num_groups=2) == sizes(groups=2) == [4, 4]
    assert sizes(groups=100) == [1] * 8
    model = layers()
    twins = overlapped(model, groups=[[model[1][0].bias, model[3][0].bias, torch.ones(1)], []])
    twins.train(2)
    assert ["1.0.bias", "3.0.bias"] in buckets_of(twins)
    mixed = overlapped(nn.ModuleList([mlp(0), mlp(1, torch.float32)]), groups=1)
    mixed.train(3, lambda nets, r: mixed.loss(nets[0], r) + nets[1](batch(r).float()).sin().mean())
    assert len(buckets_of(mixed)) == 2


# Gloo's order of a sum over three ranks depends on where a value lies in its bucket.
@pytest.mark.ranks(2, 3, transports=["auto", "mpi"])
@pytest.mark.parametrize(
    "options",
    [
        {"op": dist.Sum},
        {"gradient_predivide_factor": 3.0},
        {"compression": dist.Compression.bf16},
        {"compression": dist.Compression.fp16},
    ],
)
def test_the_bits_are_those_without_overlap(options):
    with mock.patch.dict(os.environ, DISTOPT_OVERLAP="off"):
        plain = Twins(layers().float(), **options)
    twins = overlapped(layers().float(), **options)
    for each in (plain, twins):
        for _ in range(3):
            each.zero_grad()
            each.backward()
            each.step()
    assert buckets_of(twins)
    torch.testing.assert_close(twins.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@everywhere
@pytest.mark.parametrize("set_to_none", [True, False])
def test_layers_that_differ_by_rank_and_step_in_use_and_order(set_to_none):
    twins = overlapped(layers(6))

    def loss_of(model, rank):
        draw, values = random.Random(twins.steps * 10 + rank), batch(twins.steps, rank)
        for layer in draw.choices(range(5), k=draw.randrange(1, 5)):
            if draw.random() < 0.4:
                values = checkpoint(model[layer], values.requires_grad_(), use_reentrant=True)
            else:
                values = model[layer](values)
        return values.square().mean()

    for _ in range(12):
        twins.zero_grad(set_to_none=set_to_none)
        twins.backward(loss_of)
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_what_repeats_is_learned_and_sent_once():
    twins = overlapped(bucket_bytes=0)

    def loss_of(model, rank):
        values = batch(twins.steps, rank).requires_grad_()
        for layer in (0, 3, 1, 3) if rank else (0, 3, 2, 3):
            values = checkpoint(model[layer], values, use_reentrant=True)
        return values.square().mean()

    twins.train(1, loss_of)
    counts = sent_before(twins.model[0][0].bias)
    with sent_afterwards() as late:
        twins.train(2, loss_of)
    assert counts == [6, 6] and not late


@pytest.mark.ranks(2)
def test_the_buckets_follow_the_model():
    twins = overlapped()
    twins.model[0].requires_grad_(False)
    twins.reference[0].requires_grad_(False)
    twins.train(2)
    assert len(buckets_of(twins)) == 3
    for model in (twins.model, twins.reference):
        model[0].requires_grad_(True)
        model[2:].requires_grad_(False)
    twins.train(18)
    assert buckets_of(twins) == [["1.0.bias", "1.0.weight"], ["0.0.bias", "0.0.weight"]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["at once", "in place", "through data", "replaced"])
def test_hooks_that_edit_gradients(way):
    twins = overlapped()
    edited = twins.model[3][0].weight
    edit = {
        "in place": lambda _: edited.grad.neg_(),
        "replaced": lambda _: setattr(edited, "grad", -edited.grad),
    }.get(way, lambda _: edited.grad.data.neg_())
    trigger = edited if way == "at once" else twins.model[0][0].bias
    trigger.register_post_accumulate_grad_hook(lambda param: (edit(param), None)[1])
    twins.reference[3][0].weight.register_hook(torch.neg)
    twins.train(6)
    with sent_afterwards() as late:
        twins.train(1)
    assert late == ([] if way == "at once" else ["3.0.weight"])
    assert sum(map(len, buckets_of(twins))) == 8 - len(late)


@pytest.mark.ranks(2)
def test_a_table_that_is_sparse_when_it_is_used_gets_no_bucket():
    twins = overlapped(
        nn.ModuleList([mlp(), nn.Embedding(9, 2, sparse=True).double()]),
        make=lambda params: torch.optim.SGD(params, lr=0.1),
    )

    def loss_of(nets, rank):
        rows = 0 if twins.steps % 2 else nets[1](torch.tensor([rank])).sin().sum()
        return twins.loss(nets[0], rank) + rows

    for _ in range(3):
        twins.train(1, loss_of)
        assert sum(map(len, buckets_of(twins))) == 4


@everywhere
def test_collectives_in_backward_while_ranks_send_different_buckets():
    twins = overlapped(bucket_bytes=0)
    size = dist.size()

    def forward(model, step, ranks, norm, gather):
        hidden = norm(torch.cat([model[0](batch(step, rank)) for rank in ranks])).split(4)
        hidden = [model[1 + (r + step // 3) % 2](h) for r, h in zip(ranks, hidden, strict=True)]
        return model[3](gather(torch.cat(hidden))).square().mean()

    shared, whole = (
        kind(6, affine=False).double() for kind in (dist.SyncBatchNorm, nn.BatchNorm1d)
    )
    for step in range(5):
        twins.zero_grad()
        forward(twins.model, step, [dist.rank()], shared, dist.allgather).backward()
        forward(twins.reference, step, range(size), whole, torch.clone).backward()
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_a_pass_after_one_that_was_refused_is_noticed_while_the_error_is_kept():
    twins = overlapped(backward_passes_per_step=2)
    twins.backward()
    twins.model[0][0].bias.grad.mul_(2)
    with pytest.raises(dist.DistoptError, match="was changed") as kept:
        twins.backward()
    twins.zero_grad()
    for number in range(2):
        twins.backward(number=number)
    twins.check_gradients()
    assert kept.tb


@pytest.mark.ranks(2)
def test_gradients_that_cannot_be_overwritten():
    twins = overlapped()
    twins.train(2)
    twins.zero_grad()
    own = twins.loss(twins.model, dist.rank())
    mean = sum(twins.loss(twins.reference, rank) for rank in range(2)) / 2
    for model, loss in [(twins.model, own), (twins.reference, mean)]:
        loss.backward(create_graph=True)
        sum(param.grad.square().sum() for param in model.parameters()).backward()
    twins.check_gradients()

    twins.zero_grad()
    first, second, third = (layer[0].bias for layer in twins.model[:3])
    ones = torch.ones(6, dtype=torch.float64)
    first.grad = ones * (1 + dist.rank())
    second.grad = first.grad if dist.rank() == 0 else ones * 7
    third.grad = torch.tensor(float(dist.rank()), dtype=torch.float64).expand(6)
    twins.optimizer.synchronize()
    torch.testing.assert_close(
        [p.grad for p in (first, second, third)], [ones * 1.5, ones * 4, ones / 2]
    )


@everywhere
def test_passes_that_fail_on_some_ranks():
    twins = overlapped()
    twins.train(2)
    for layer_by_rank in [(1, 1, 1), (1, 3, 2), (2, None, None)]:
        twins.zero_grad()
        if layer := layer_by_rank[dist.rank()]:
            fail_before(layer, twins)
            assert under_way() == 4 - layer
        assert dist.allreduce(torch.ones(())) == 1
        twins.train(2)
    assert under_way() == 0
    if dist.rank() == 0:  # and the job ends with buckets that no other rank sends
        fail_before(1, twins)


@pytest.mark.ranks(2, transports=["auto", "torch"])
def test_only_an_exchange_needs_the_other_ranks():
    twins = overlapped()
    for _ in range(2):
        twins.weighted_backward(lambda rank: [4])
        twins.step()
    if dist.rank() == 1:
        dist.shutdown()
        return
    with pytest.raises(dist.DistoptError, match="exited"):
        dist.barrier()
    twins.weighted_backward(lambda rank: [4])
    with pytest.raises(dist.DistoptError, match="exited"):
        twins.step()


@everywhere
def test_the_buckets_of_a_dropped_optimizer_are_answered():
    dropped = overlapped()
    dropped.train(2)
    if dist.rank() == 0:
        fail_before(1, dropped)
    if dist.rank() != 1:
        del dropped
        gc.collect()
    Twins().train(1)
    assert under_way() == 0


@everywhere
@pytest.mark.parametrize("loss_scale", [None, dist.LossScale(8.0, growth_interval=3)])
def test_weighted_passes(loss_scale):
    twins = overlapped(backward_passes_per_step=2, loss_scale=loss_scale)
    counts = sent_before(twins.model[0][0].bias)
    for rows in ([[8, 2]] * 3, [[3, 8], [5, 1], [2]], [[2], [], [4, 4]], [[1, 40], [2, 2], [0, 1]]):
        twins.zero_grad()
        twins.weighted_backward(rows.__getitem__)
        twins.step()
        twins.check_gradients()
    twins.zero_grad()
    if dist.rank() == 0:  # a window that is thrown away, with all its buckets sent
        for _ in range(2):
            twins.optimizer.backward(twins.loss(twins.model, 9), weight=3)
    for _ in range(2):
        twins.zero_grad()
        with sent_afterwards() as late:
            twins.weighted_backward(lambda rank: [2, 3 + rank])
            twins.step()
    assert counts[-2:] == [0, 3] and not late
    twins.check()


@pytest.mark.ranks(2)
def test_an_overflow_in_a_bucket_is_skipped_by_all():
    twins = overlapped(loss_scale="dynamic")
    for poison in (1, 1, torch.nan if dist.rank() else 1):
        twins.optimizer.zero_grad()
        with sent_afterwards() as late:
            twins.optimizer.backward(twins.loss(twins.model, dist.rank()) * poison)
            twins.optimizer.step()
    assert not late and not twins.optimizer.stepped and twins.optimizer.loss_scale == 2**14
    assert_same_on_all_ranks(twins.model.parameters())


@everywhere
def test_optimizers_that_ranks_reach_in_turns():
    pair = [overlapped(), overlapped()]
    for step in range(6):
        for number, twins in enumerate(pair):
            twins.zero_grad()
            for rank in range(dist.size()):
                if step < 2 or (rank + step + number) % 2:
                    (twins.loss(twins.reference, rank) / dist.size()).backward()
        reached = [t for n, t in enumerate(pair) if step < 2 or (dist.rank() + step + n) % 2]
        sum(twins.loss(twins.model, dist.rank()) for twins in reached).backward()
        for twins in pair:
            twins.step()
    for twins in pair:
        twins.check()
