"""Ranks that part get an error before the update, and can sync and go on."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import distopt.torch as dist
from distopt.base.log import logger
from distopt.torch.replica import tensors
from distopt.training import replica, same_data
from sharded import adamw, rmsprop
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp, momentum_with_decay

EVERY_TRANSPORT = ["auto", "mpi", "torch"]
every_path = pytest.mark.parametrize(
    "options",
    [{}, {"shard": True}, {"shard": True, "make": rmsprop}, {"backward_passes_per_step": 2}],
    ids=["whole", "parts", "owners", "short window"],
)


def large_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 3)).double()


def step(model, optimizer, *key):
    optimizer.zero_grad()
    mean_loss(model, batch(*key, dist.rank())).backward()
    optimizer.step()


def is_last():
    return dist.rank() == dist.size() - 1


@contextlib.contextmanager
def refused_with_nothing_changed(model, pattern):
    before = copy.deepcopy(list(model.parameters()))
    with pytest.raises(dist.MismatchError, match=pattern):
        yield
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)


def updates_until_refused(model, optimizer, pattern):
    for count in range(1, 65):
        before = copy.deepcopy(list(model.parameters()))
        try:
            step(model, optimizer, count)
        except dist.MismatchError as error:
            assert pattern in str(error)
            torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
            return count
    pytest.fail("64 updates went through")


@pytest.mark.ranks(3, transports=EVERY_TRANSPORT)
@every_path
@pytest.mark.parametrize("changed", ["lr", "weight"])
def test_a_script_can_catch_the_error_sync_and_go_on(options, changed):
    twins = Twins(**options)
    twins.train(4)
    if is_last() and changed == "lr":
        twins.optimizer.param_groups[0]["lr"] /= 2
    elif is_last():
        twins.model[2].weight.data[-1, -1] += 0.01
    what = "lr of parameter group 0" if changed == "lr" else "the weight '2.weight'"
    with refused_with_nothing_changed(twins.model, f"{what} differs between rank 0 and rank 2 "):
        step(twins.model, twins.optimizer, 0)
    assert all(param.grad is None for param in twins.model.parameters())
    if changed == "lr":
        twins.optimizer.broadcast_replica()
    else:
        dist.broadcast_parameters(twins.model.state_dict(), 0)
        dist.broadcast_optimizer_state(twins.optimizer, 0)
    twins.train(3)


@pytest.mark.ranks(2)
@every_path
def test_a_rate_that_changes_after_backward_is_caught_in_that_update(options):
    twins = Twins(large_mlp(), **options)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(twins.optimizer, patience=0)
    twins.train(4)
    plateau.step(1.0)
    twins.zero_grad()
    twins.backward()
    plateau.step(0.5 + dist.rank())
    with refused_with_nothing_changed(twins.model, "lr of .* ReduceLROnPlateau"):
        twins.optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])
@pytest.mark.parametrize("changed", ["weight", "state", "frozen", "buffer"])
def test_one_element_of_a_large_model_is_found_within_64_updates(changed, on_device):
    model = large_mlp()
    model[0].requires_grad_(False)
    model.register_buffer("table", torch.zeros(100_000))
    optimizer = adamw(model[1:].parameters())
    with passing_for_a_device() if on_device else contextlib.nullcontext():
        dist.DistributedOptimizer(optimizer, model)
        for number in range(3):
            step(model, optimizer, number)
        tensor, label = {
            "weight": (model[1].weight, "the weight '1.weight'"),
            "state": (optimizer.state[model[1].weight]["exp_avg_sq"], "state for '1.weight'"),
            "frozen": (model[0].bias, "the frozen weight '0.bias'"),
            "buffer": (model.table, "the buffer 'table'"),
        }[changed]
        tensor.data.view(-1)[-7] += dist.rank()
        if changed == "state":  # which sets the weight apart too
            optimizer.param_groups[0]["lr"] = 0.0
        assert updates_until_refused(model, optimizer, label) > 1


@contextlib.contextmanager
def passing_for_a_device():
    """The core reads no tensor of the replica, as it cannot on a GPU."""
    fingerprint = replica._core.fingerprint

    def hidden(value):
        if isinstance(value, dict):
            return {key: hidden(each) for key, each in value.items() if isinstance(key, str)}
        if isinstance(value, list):
            return list(map(hidden, value))
        return mock.Mock(tensor=value) if isinstance(value, torch.Tensor) else value

    def on_a_device(value, first=0.0, last=1.0, convert=None, ignored=None):
        revealing = convert and (lambda each, *span: convert(getattr(each, "tensor", each), *span))
        return fingerprint(hidden(value), first, last, revealing, ignored)

    with (
        mock.patch.object(replica._core, "fingerprint", on_a_device),
        mock.patch.object(tensors, "is_on_host", lambda _: False),
    ):
        yield


@pytest.mark.ranks(2)
def test_a_sharded_update_does_not_overwrite_an_edit_unseen():
    twins = Twins(large_mlp(), adamw, shard=True)
    twins.train(4)
    twins.model[2].bias.data += dist.rank()
    assert updates_until_refused(twins.model, twins.optimizer, "'2.bias'") == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_a_state_that_one_rank_has_loaded_is_caught_at_once(shard):
    earlier = Twins(large_mlp(), adamw)
    earlier.train(2)
    twins = Twins(large_mlp(), adamw, shard=shard)
    if dist.rank() == 0:
        twins.optimizer.load_state_dict(earlier.optimizer.state_dict())
    assert updates_until_refused(twins.model, twins.optimizer, "the optimizer's state") == 1


@pytest.mark.ranks(3)
def test_a_process_set_syncs_from_its_first_rank_and_keeps_what_is_local():
    pair, model = dist.add_process_set([1, 2]), mlp(dist.rank())
    optimizer = adamw(model.parameters())
    dist.DistributedOptimizer(optimizer, model, process_set=pair, local=[model[2]])
    model[0].bias.data += dist.rank()
    optimizer.broadcast_replica()
    first = min(dist.rank(), 1)
    assert torch.equal(model[0].bias, mlp(first)[0].bias + first)
    assert torch.equal(model[2].bias, mlp(dist.rank())[2].bias)
    step(model, optimizer, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("updates_the_scale", [False, True])
def test_a_grad_scaler_goes_on_after_the_error(updates_the_scale):
    twins, scaler = Twins(), torch.amp.GradScaler("cpu")
    twins.model[0].bias.data += dist.rank()
    scaler.scale(twins.loss(twins.model, dist.rank())).backward()
    with pytest.raises(dist.MismatchError):
        scaler.step(twins.optimizer)
    if updates_the_scale:
        scaler.update()
    twins.optimizer.broadcast_replica()
    with pytest.raises(dist.DistoptError, match=r"optimizer.attach\(scaler\)"):
        twins.optimizer.step()
    twins.optimizer.attach(scaler)
    twins.backward(lambda m, rank: (scaler.scale if m is twins.model else abs)(twins.loss(m, rank)))
    scaler.step(twins.optimizer)
    twins.plain.step()
    twins.check()


@pytest.mark.ranks(2)
def test_ranks_may_step_their_optimizers_in_different_orders_and_are_still_checked():
    all_twins = [Twins(mlp(seed)) for seed in range(3)]

    def train():
        for twins in all_twins:
            twins.zero_grad()
            twins.backward()
        for twins in all_twins[dist.rank() :] + all_twins[: dist.rank()]:
            twins.step()

    for _ in range(3):
        train()
    for twins in all_twins:
        twins.check()
    all_twins[2].optimizer.param_groups[0]["lr"] += dist.rank()
    with pytest.raises(dist.MismatchError, match="lr of"):
        train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_a_clip_over_more_parameters_is_refused_however_small_the_rate(shard):
    model = mlp(dtype=torch.float32)
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1e-9)
    dist.DistributedOptimizer(optimizer, model, shard=shard)
    mean_loss(model, batch(dist.rank(), dtype=torch.float32)).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with refused_with_nothing_changed(model, "the gradient of '0.*over more parameters"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_steady_drift_does_not_pass_as_rounding():
    twins = Twins(mlp(dtype=torch.float32))
    with pytest.raises(dist.MismatchError, match=r"the weight '2\.bias'"):
        for twins.steps in range(64):
            twins.model[2].bias.data += 1e-6 * dist.rank()
            twins.zero_grad()
            twins.backward()
            twins.step()
    assert twins.steps > 0


@pytest.mark.ranks(2)
def test_a_layer_that_is_added_later_is_checked_at_once():
    model = mlp()
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), model)
    for number in range(4):
        step(model, optimizer, number)
    torch.manual_seed(dist.rank())
    model.append(nn.Linear(3, 3).double().requires_grad_(False))
    assert updates_until_refused(model, optimizer, "the frozen weight '3.weight'") == 1


def first_batch_sets_a_bias(model, optimizer):
    model[0].bias.data.copy_(batch(dist.rank()).mean())


def forward_edits_a_weight(model, optimizer):
    def edit(layer, args):
        layer.bias.data += args[0].mean()

    model[0].register_forward_pre_hook(edit)


def a_hook_updates(model, optimizer):
    def update(param):
        param.data -= param.grad

    model[2].bias.register_post_accumulate_grad_hook(update)


def a_second_optimizer_is_plain(model, optimizer):
    second = momentum_with_decay([optimizer.param_groups[0]["params"].pop()])
    optimizer.register_step_post_hook(lambda *_: second.step())


def the_clip_covers_more(model, optimizer):
    optimizer.param_groups[0]["params"].pop()

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    optimizer.register_step_pre_hook(clip)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "observed"])
@pytest.mark.parametrize(
    "mistake",
    [
        first_batch_sets_a_bias,
        forward_edits_a_weight,
        a_hook_updates,
        a_second_optimizer_is_plain,
        the_clip_covers_more,
    ],
)
def test_mistakes_that_set_the_ranks_apart(mistake, is_given):
    model = mlp()
    optimizer = momentum_with_decay(model.parameters())
    dist.DistributedOptimizer(optimizer, model if is_given else None)
    mistake(model, optimizer)
    with pytest.raises(dist.MismatchError, match=r"the weight .* Likely causes"):
        for number in range(2):
            step(model, optimizer, number)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_difference_of_rounding_size_is_repaired(dtype):
    twins = Twins(mlp(dtype=dtype))
    for number in range(3):
        twins.zero_grad()
        twins.backward()
        if is_last() and number:
            weight, group = twins.model[0].weight.data, twins.optimizer.param_groups[0]
            weight.copy_(torch.nextafter(weight, torch.full_like(weight, 9)))
            group["lr"] *= 1 + 1e-15
        twins.step()
        assert_same_on_all_ranks(twins.model.parameters())
    assert dist.allgather_object(twins.optimizer.param_groups[0]["lr"]) == [0.1] * dist.size()


@pytest.mark.ranks(2)
def test_ranks_may_differ_in_layout_and_implementation():
    twins = Twins(make=lambda params: torch.optim.Adam(params, 0.01), broadcast=False)
    twins.optimizer.param_groups[0]["foreach"] = bool(dist.rank())
    if dist.rank():
        twins.model[0].weight.data = twins.model[0].weight.data.t().contiguous().t()
        twins.optimizer.param_groups[0]["note"] = "only here"
        twins.optimizer.state[twins.model[0].bias]  # leaves an empty entry
    twins.train(3)


@pytest.mark.ranks(2)
def test_adasum_has_a_state_and_a_rate_on_each_rank_but_one_model():
    model = mlp()
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), model, op=dist.Adasum)
    optimizer.param_groups[0]["lr"] *= 1 + dist.rank()
    for number in range(3):
        step(model, optimizer, number)
    model[0].bias.data += dist.rank()
    assert updates_until_refused(model, optimizer, "'0.bias'") == 1


@pytest.mark.ranks(2)
def test_a_rank_without_passes_may_step_while_the_others_are_in_backward():
    first, second = Twins(), Twins(mlp(1))
    for _ in range(3):
        for twins in first, second:
            twins.zero_grad()
            if dist.rank() == 0:
                twins.loss(twins.model, 0).backward()
            (twins.loss(twins.reference, 0) / 2).backward()
        for twins in first, second:
            twins.step()
    first.check()
    second.check()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("same_steps", [0, 1, 5])
def test_ranks_with_the_same_data_get_one_warning(same_steps, shard):
    with (
        mock.patch.object(logger, "warning") as warn,
        mock.patch.object(same_data, "_warned", set()),
    ):
        for twins in Twins(shard=shard), Twins(shard=shard):
            twins.train(same_steps, lambda model, _: mean_loss(model, batch(0)))
            twins.train(2)
    assert warn.call_count == (same_steps > 1 and dist.rank() == 0)
    assert all("same data" in call.args[0] for call in warn.call_args_list)
