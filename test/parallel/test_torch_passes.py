"""Several plain backward passes in a step, and PyTorch's own recipes for clipping and scaling."""

import copy
import gc

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import distopt.torch as dist
from twins import Twins, batch, mean_loss, mlp

CLEARINGS = {
    "optimizer": lambda twins: twins.optimizer.zero_grad(),
    "optimizer, in place": lambda twins: twins.optimizer.zero_grad(set_to_none=False),
    "model": lambda twins: twins.model.zero_grad(),
    "model, in place": lambda twins: twins.model.zero_grad(set_to_none=False),
    "data": lambda twins: [param.grad.data.zero_() for param in twins.model.parameters()],
}


def local_gradients_differ(twins):
    gathered = dist.allgather(twins.model[2].bias.grad[None])
    return not torch.equal(gathered[0], gathered[1])


@pytest.mark.ranks(2, 3)
def test_the_last_pass_of_a_window_exchanges():
    twins = Twins(backward_passes_per_step=3)
    for _ in range(2):
        twins.zero_grad()
        for number in range(3):
            twins.backward(number=number)
            assert local_gradients_differ(twins) == (number < 2)
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks
@pytest.mark.parametrize("window", [1, 3])
def test_windows_that_are_short_or_long(window):
    twins = Twins(backward_passes_per_step=window)
    for passes in (1, 4, 2, 3, 7):
        twins.zero_grad()
        for number in range(passes):
            twins.backward(number=number)
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_the_number_of_passes_can_change():
    twins = Twins()
    for passes in (1, 3, 2, 1):
        twins.optimizer.set_backward_passes_per_step(passes)
        twins.loss(twins.model, 0, 9).backward()
        twins.model.zero_grad()
        twins.plain.zero_grad()
        for number in range(passes):
            twins.backward(number=number)
            assert local_gradients_differ(twins) == (number < passes - 1)
        twins.step()
        twins.zero_grad()
        assert copy.deepcopy(twins.optimizer).backward_passes_per_step == passes
    twins.check()
    with pytest.raises(ValueError, match="backward_passes_per_step"):
        twins.optimizer.backward_passes_per_step = 0


@pytest.mark.ranks(2, 3)
def test_ranks_with_different_numbers_of_passes():
    twins = Twins(backward_passes_per_step=dist.size())
    for _ in range(2):
        twins.zero_grad()
        for rank in range(dist.size()):
            for number in range(rank + 1):
                (twins.loss(twins.reference, rank, number) / dist.size()).backward()
        for number in range(dist.rank() + 1):
            twins.loss(twins.model, dist.rank(), number).backward()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_gradients_that_are_never_cleared_keep_adding_up():
    twins = Twins()
    for _ in range(3):
        twins.backward()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", CLEARINGS)
@pytest.mark.parametrize("discarded", [1, 2])
def test_clearing_ends_a_window(way, discarded):
    twins = Twins(backward_passes_per_step=2, op=dist.Sum)
    for _ in range(2):
        for _ in range(discarded):
            twins.loss(twins.model, dist.rank(), 9).backward()
        CLEARINGS[way](twins)
        twins.plain.zero_grad()
        for number in range(2):
            twins.loss(twins.model, dist.rank(), number).backward()
            assert local_gradients_differ(twins) == (number == 0)
            sum(twins.loss(twins.reference, rank, number) for rank in range(2)).backward()
        twins.step()
        CLEARINGS[way](twins)
    twins.check()


@pytest.mark.ranks(2)
def test_a_pass_with_zero_gradients_still_counts():
    twins = Twins(backward_passes_per_step=2)
    twins.backward(lambda model, rank: twins.loss(model, rank) * rank)
    twins.backward(number=1)
    twins.check_gradients()


@pytest.mark.ranks(2)
def test_passes_in_no_sync_are_not_counted():
    twins = Twins()
    for _ in range(2):
        twins.zero_grad()
        with twins.optimizer.no_sync():
            twins.backward(number=0)
            twins.backward(number=1)
        assert local_gradients_differ(twins)
        twins.backward(number=2)
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["an extra pass", "no clearing"])
def test_sum_refuses_to_count_a_gradient_twice(cause):
    twins = Twins(op=dist.Sum)
    twins.loss(twins.model, dist.rank()).backward()
    if cause == "no clearing":
        twins.optimizer.step()
    before = twins.model[0].weight.clone()
    twins.loss(twins.model, dist.rank()).backward()
    with pytest.raises(dist.DistoptError, match=r"op=Sum.*backward_passes_per_step is 1"):
        twins.optimizer.step()
    assert torch.equal(twins.model[0].weight, before)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("window", [1, 2])
def test_clip_grad_norm(window):
    twins = Twins(backward_passes_per_step=window)
    for _ in range(3):
        twins.zero_grad()
        for number in range(window):
            twins.backward(number=number)
        norms = [clip_grad_norm_(m.parameters(), 0.1) for m in (twins.model, twins.reference)]
        torch.testing.assert_close(*norms)
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: clip_grad_norm_(model.parameters(), 0.01),
        lambda model: [param.grad.data.mul_(0.5) for param in model.parameters()],
        lambda model: setattr(model[0].bias, "grad", model[0].bias.grad.clamp(0)),
    ],
    ids=["in place", "through data", "replaced"],
)
def test_editing_a_short_window_needs_synchronize(edit):
    twins = Twins(backward_passes_per_step=2)
    twins.backward()
    edit(twins.model)
    with pytest.raises(dist.DistoptError, match=r"after 1 of 2 backward.*synchronize\(\)"):
        twins.optimizer.step()
    twins.check()

    twins.zero_grad()
    twins.backward()
    twins.optimizer.synchronize()
    twins.optimizer.synchronize()
    edit(twins.model)
    edit(twins.reference)
    with twins.optimizer.skip_synchronize():
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, "clip_grad_norm_", "clip="])
def test_grad_scaler_skips_on_all_ranks_together(fused, clip):
    twins = Twins(
        mlp(dtype=torch.float32),
        lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9, fused=fused),
        clip=dist.ClipNorm(0.1) if clip == "clip=" else None,
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(4):
        twins.zero_grad()
        poison = torch.inf if (step, dist.rank()) == (1, 1) else 1.0
        scaler.scale(twins.loss(twins.model, dist.rank()) * poison).backward()
        if clip == "clip_grad_norm_":
            scaler.unscale_(twins.optimizer)
            clip_grad_norm_(twins.model.parameters(), 0.1)
        scaler.step(twins.optimizer)
        scaler.update()
        if step != 1:
            whole = torch.cat([batch(0, r, 0, dtype=torch.float32) for r in range(dist.size())])
            mean_loss(twins.reference, whole).backward()
            clip_grad_norm_(twins.reference.parameters(), 0.1 if clip else torch.inf)
            twins.plain.step()
    assert scaler.get_scale() == 512
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_in_a_short_window_needs_synchronize(fused):
    twins = Twins(make=lambda p: torch.optim.Adam(p, fused=fused), backward_passes_per_step=2)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(twins.loss(twins.model, dist.rank())).backward()
    with pytest.raises(dist.DistoptError, match=r"synchronize\(\)"):
        scaler.step(twins.optimizer)
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("window", [1, 2])
def test_training_goes_on_after_a_pass_that_failed(window):
    twins = Twins(backward_passes_per_step=window)
    hidden = twins.model[0](batch(0))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        twins.model[2](hidden).sum().backward()
    twins.train()


def wrapped_line(**options):
    model = torch.nn.Linear(2, 1)
    return model, dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), **options)


@pytest.mark.ranks(2)
def test_a_clip_between_passes_inside_no_sync_is_refused():
    model, optimizer = wrapped_line()
    with pytest.raises(dist.DistoptError, match="synchronize"):
        with optimizer.no_sync():
            model(torch.ones(2) + dist.rank()).backward()
        clip_grad_norm_(model.parameters(), 0.1)
        model(torch.ones(2)).backward()
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_clip_that_no_step_applies_is_refused():
    model, optimizer = wrapped_line(clip=dist.ClipNorm(1))
    with pytest.raises(dist.DistoptError, match="never called"):
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.ones(2)).backward()
            with torch.no_grad():
                model.bias -= 0.01


@pytest.mark.ranks(2)
def test_an_optimizer_that_is_dropped_in_a_cycle_ends_alike_on_all_ranks():
    model, optimizer = wrapped_line()
    trial = torch.optim.SGD(model.parameters(), 1)
    dist.DistributedOptimizer(trial, attach=[torch.optim.lr_scheduler.ExponentialLR(trial, 1.1)])
    start = model.bias.item()
    del trial
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.ones(2)) * (1 + 2 * dist.rank())).backward()
        optimizer.step()
        if dist.rank() == 0:
            gc.collect()
    assert model.bias.item() == pytest.approx(start - 6)


@pytest.mark.ranks(2)
def test_wrapping_broadcasts_a_buffer_that_is_expanded():
    model = torch.nn.Linear(2, 1)
    model.register_buffer("grid", (torch.arange(3.0) + dist.rank()).expand(2, 3), persistent=False)
    dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
    assert model.grid.tolist() == [[0, 1, 2]] * 2
