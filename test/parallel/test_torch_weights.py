"""`optimizer.backward(loss, weight)` gives the mean over the items of all passes and ranks."""

import copy
import random

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import Twins, assert_equal_models, batch, mean_loss, mlp, momentum_with_decay


@pytest.mark.ranks
@pytest.mark.parametrize("loss_scale", [None, 1000.0, "dynamic"])
@pytest.mark.parametrize("clearing", ["none", "zeros", "never"])
def test_any_split_of_a_batch_gives_one_update(loss_scale, clearing):
    twins = Twins(backward_passes_per_step=4, loss_scale=loss_scale)

    def rows_of(rank):
        draw = random.Random(twins.steps * 10 + rank)
        rows = [draw.choice([0, 1, 2, 3, 7, 40]) for _ in range(draw.randrange(4))]
        return [*rows, 5] if rank == twins.steps % dist.size() else rows

    for _ in range(8):
        twins.plain.zero_grad()
        if clearing != "never":
            twins.optimizer.zero_grad(set_to_none=clearing == "none")
        twins.weighted_backward(rows_of)
        twins.step()
        assert twins.optimizer.stepped
        twins.check_gradients()
    twins.check()


@pytest.mark.ranks(1, 2)
def test_tokens_count_once_each():
    torch.manual_seed(0)
    twins = Twins(nn.Embedding(5, 5).double(), backward_passes_per_step=3)
    tokens = torch.randint(5, (dist.size(), 3, 9))
    targets = torch.where(torch.rand(tokens.shape) < 0.5, tokens.flip(2), -100)
    targets[0, 1] = -100
    for inputs, labels in zip(tokens[dist.rank()], targets[dist.rank()], strict=True):
        loss = nn.functional.cross_entropy(twins.model(inputs), labels)
        twins.optimizer.backward(loss, weight=(labels >= 0).sum())
    nn.functional.cross_entropy(twins.reference(tokens.flatten()), targets.flatten()).backward()
    twins.optimizer.synchronize()
    twins.check_gradients()
    twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
def test_the_default_weight_is_one_and_fractions_work():
    twins = Twins(backward_passes_per_step=2)
    twins.optimizer.backward(twins.loss(twins.model, dist.rank(), 0))
    twins.optimizer.backward(twins.loss(twins.model, dist.rank(), 1), weight=0.3 * dist.rank())
    ranks = range(dist.size())
    total = sum(
        twins.loss(twins.reference, r, 0) + 0.3 * r * twins.loss(twins.reference, r, 1)
        for r in ranks
    )
    (total / sum(1 + 0.3 * r for r in ranks)).backward()
    twins.step()
    twins.check()


@pytest.mark.ranks(1, 2)
def test_an_update_with_no_items_is_skipped():
    twins = Twins(loss_scale=dist.LossScale(8, growth_interval=1))
    twins.weighted_backward(lambda rank: [3])
    twins.step()
    twins.zero_grad(set_to_none=False)
    twins.optimizer.backward(twins.model(batch(0)).sum() / 0, weight=0)
    twins.optimizer.step()
    assert not twins.optimizer.stepped and twins.optimizer.loss_scale == 16
    twins.check()


@pytest.mark.ranks(2)
def test_it_never_waits_for_other_ranks():
    twins = Twins()
    if dist.rank() == 1:
        dist.barrier()
    twins.weighted_backward(lambda rank: [2 + rank])
    if dist.rank() == 0:
        dist.barrier()
    twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
def test_unused_parameters_count_the_whole_weight():
    twins = Twins(nn.ModuleList([mlp(0), mlp(1), mlp(2)]), backward_passes_per_step=2)
    passes = [(rank, rank % 2, 2 + 3 * rank) for rank in range(dist.size())] + [(0, 0, 1)]
    for rank, head, rows in passes:
        inputs = batch(rank, rows, rows=rows)
        share = rows / sum(rows for _, _, rows in passes)
        (mean_loss(twins.reference[head], inputs) * share).backward()
        if rank == dist.rank():
            twins.optimizer.backward(mean_loss(twins.model[head], inputs), weight=rows)
    twins.step()
    twins.check_gradients()
    twins.check()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("rows", [(1, 9, 40), (5, 0, 2)])
def test_a_collective_in_the_graph(rows):
    """As in synchronised batch normalisation, each rank's loss depends on all ranks' data."""
    twins = Twins(loss_scale="dynamic")
    for scale in (1, 1, 5):
        twins.zero_grad()
        parts = [batch(twins.steps, r, rows=rows[r] * scale) for r in range(dist.size())]
        own = twins.model(parts[dist.rank()])
        loss = (own - dist.allgather(own).mean(0)).pow(4).mean()
        twins.optimizer.backward(loss, weight=len(own))
        whole = twins.reference(torch.cat(parts))
        (whole - whole.mean(0)).pow(4).mean().backward()
        twins.step()
        twins.check_gradients()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_one_loss_for_several_optimizers(clear):
    nets = nn.ModuleList([mlp(0), mlp(1)])
    reference = copy.deepcopy(nets)
    first, second = (momentum_with_decay(net.parameters()) for net in nets)
    dist.DistributedOptimizer(first, backward_passes_per_step=2, loss_scale="dynamic")
    dist.DistributedOptimizer(second)
    plain = momentum_with_decay(reference.parameters())

    def loss_of(nets, rank, number, step):
        inputs = batch(step, rank, number, rows=1 + 4 * rank + number)
        uses_both = (rank + number + step) % 3 == 0
        return sum(mean_loss(net, inputs) for net in nets[: 1 + uses_both]), len(inputs)

    for step in range(4):
        for each in (plain, *([nets] if clear == "model" else [first, second])):
            each.zero_grad()
        for number in range(2):
            first.backward(*loss_of(nets, dist.rank(), number, step))
        parts = [loss_of(reference, r, n, step) for r in range(dist.size()) for n in range(2)]
        (sum(loss * rows for loss, rows in parts) / sum(rows for _, rows in parts)).backward()
        for optimizer in (first, second, plain):
            optimizer.step()
    assert_equal_models(nets, reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_gan(clear):
    torch.manual_seed(0)
    nets = nn.ModuleList([nn.Linear(6, 6), mlp()]).double()
    reference = copy.deepcopy(nets)
    wrapped = [
        dist.DistributedOptimizer(momentum_with_decay(net.parameters()), loss_scale=scale)
        for net, scale in zip(nets, (64, "dynamic"), strict=True)
    ]
    plain = [momentum_with_decay(net.parameters()) for net in reference]

    def loss_of(nets, noise, turn):
        fake = nets[0](noise)
        return (nets[1](fake.detach() if turn else fake) - turn).square().mean()

    for step, turn in enumerate([1, 0, 0, 1, 0, 1]):
        parts = [batch(step, rank, rows=2 + 3 * rank) for rank in range(2)]
        (wrapped if clear == "optimizer" else nets)[turn].zero_grad()
        wrapped[turn].backward(loss_of(nets, parts[dist.rank()], turn), len(parts[dist.rank()]))
        wrapped[turn].step()
        plain[turn].zero_grad()
        loss_of(reference, torch.cat(parts), turn).backward()
        plain[turn].step()
    assert_equal_models(nets, reference)


@pytest.mark.ranks(1, 2, 3)
def test_lbfgs_gets_the_weighted_loss():
    twins = Twins(make=lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"))
    parts = [batch(rank, rows=[5, 0, 2][rank]) for rank in range(dist.size())]

    def closure():
        twins.optimizer.zero_grad()
        loss = mean_loss(twins.model, parts[dist.rank()])
        twins.optimizer.backward(loss, weight=len(parts[dist.rank()]))
        return loss

    def whole():
        twins.plain.zero_grad()
        loss = mean_loss(twins.reference, torch.cat(parts))
        loss.backward()
        return loss

    torch.testing.assert_close(twins.optimizer.step(closure), twins.plain.step(whole))
    twins.check()


@pytest.mark.ranks(2)
def test_a_pass_beyond_the_window_is_refused_and_loses_nothing():
    twins = Twins(backward_passes_per_step=2)
    twins.weighted_backward(lambda rank: [2, 3 + rank])
    with pytest.raises(dist.DistoptError, match=r"pass 3 .* backward_passes_per_step is 2"):
        twins.optimizer.backward(twins.loss(twins.model, 0), weight=100)
    twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_passes_in_no_sync_have_weight_but_no_limit():
    twins = Twins()
    with twins.optimizer.no_sync():
        twins.weighted_backward(lambda rank: [2, 3 + rank, 1])
    twins.step()
    twins.check()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("order", ["plain first", "plain last"])
def test_mixing_with_plain_backward_is_refused(window, order):
    twins = Twins(backward_passes_per_step=window)
    passes = [torch.Tensor.backward, twins.optimizer.backward]
    with pytest.raises(dist.DistoptError, match=r"mix passes"):
        for backward in passes if order == "plain first" else reversed(passes):
            backward(twins.loss(twins.model, dist.rank()))
        twins.optimizer.step()
    twins.check()
    twins.model.zero_grad()
    twins.weighted_backward(lambda rank: [1 + rank])
    twins.step()
    twins.train(1)


@pytest.mark.ranks(2)
def test_mixing_between_ranks_is_refused():
    twins = Twins()
    backward = twins.optimizer.backward if dist.rank() else torch.Tensor.backward
    with pytest.raises(dist.DistoptError, match="on every rank"):
        backward(twins.loss(twins.model, dist.rank()))
        twins.optimizer.step()
    twins.train(1)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("misuse", ["clip", "assign", "pass after synchronize"])
def test_gradients_are_not_for_editing_before_the_exchange(misuse):
    twins = Twins(nn.ModuleList([mlp(), mlp()]), backward_passes_per_step=2)
    twins.optimizer.backward(twins.loss(twins.model[0], dist.rank()))
    with pytest.raises(dist.DistoptError, match=r"synchronize\(\)"):
        if misuse == "clip":
            nn.utils.clip_grad_norm_(twins.model.parameters(), 0.01)
        elif misuse == "assign":
            twins.model[1][0].bias.grad = torch.ones(8).double()
        else:
            twins.optimizer.synchronize()
            twins.optimizer.backward(twins.loss(twins.model[0], dist.rank()))
        twins.optimizer.step()
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_pass_that_fails_spoils_the_window_until_it_is_cleared(in_place):
    twins = Twins(backward_passes_per_step=2)
    twins.optimizer.backward(twins.loss(twins.model, 0), weight=50)
    hidden = twins.model[0](batch(0))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twins.optimizer.backward(twins.model[2](hidden).sum())
    with pytest.raises(dist.DistoptError, match="failed halfway"):
        twins.optimizer.step()
    twins.model.zero_grad(set_to_none=not in_place)
    twins.weighted_backward(lambda rank: [2, 1 + rank])
    twins.step()
    twins.check()


@pytest.mark.ranks(1)
def test_wrong_arguments_are_named_and_change_nothing():
    twins = Twins()
    loss = twins.loss(twins.model, 0)
    for arguments, error, text in [
        ({"loss": loss, "weight": -1}, ValueError, "weight"),
        ({"loss": loss, "weight": float("nan")}, ValueError, "weight"),
        ({"loss": loss, "weight": float("inf")}, ValueError, "weight"),
        ({"loss": loss, "weight": "3"}, TypeError, "weight"),
        ({"loss": loss, "weight": torch.ones(2)}, TypeError, "weight"),
        ({"loss": loss.expand(2)}, ValueError, r"loss must be one real number.*\(2,\)"),
        ({"loss": loss.item()}, TypeError, "loss must be"),
        ({"loss": loss.detach()}, ValueError, "loss does not depend"),
        ({"loss": loss, "wieght": 2}, TypeError, "wieght"),
    ]:
        with pytest.raises(error, match=text):
            twins.optimizer.backward(**arguments)
    twins.weighted_backward(lambda rank: [3])
    twins.step()
    twins.check()
    with pytest.raises(dist.DistoptError, match="op is Sum"):
        Twins(op=dist.Sum).optimizer.backward(loss)


@pytest.mark.ranks(2)
def test_synchronize_keeps_an_update_with_no_items_skipped():
    twins = Twins()
    twins.train(1)
    twins.zero_grad(set_to_none=False)
    twins.optimizer.backward(mean_loss(twins.model, batch(0, rows=0)), weight=0)
    twins.optimizer.synchronize()
    twins.optimizer.step()
    assert not twins.optimizer.stepped
    twins.check()


@pytest.mark.ranks(2)
def test_a_rank_whose_items_are_all_masked_still_feeds_a_collective():
    twins = Twins()
    own = twins.model(batch(dist.rank()))
    errors = (own - dist.allreduce(own.mean(0))).square().sum(1)
    mask = torch.full((4,), dist.rank() == 0)
    twins.optimizer.backward((errors * mask).sum() / mask.sum(), weight=mask.sum())
    whole = twins.reference(torch.cat([batch(0), batch(1)]))
    (whole - whole.mean(0))[:4].square().sum(1).mean().backward()
    twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_light_passes_after_heavy_ones_survive_float16_compression():
    param = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([param], lr=0)
    optimizer = dist.DistributedOptimizer(optimizer, compression=dist.Compression.fp16)
    for weight in (2**20, 4):
        optimizer.backward(param.sum() * 2**-10, weight)
        optimizer.step()
        assert param.grad.item() == 2**-10


@pytest.mark.ranks(2)
def test_a_compressor_of_ones_own_is_called_whatever_attributes_it_has():
    class Signs:
        wire = "float16"

        def compress(self, tensor):
            return tensor.sign(), None

        def decompress(self, tensor, _):
            return tensor

    param = nn.Parameter(torch.zeros(1))
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param], lr=1), compression=Signs())
    optimizer.backward(param.sum() * 5)
    optimizer.step()
    assert param.item() == -1
