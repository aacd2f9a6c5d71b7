"""Frozen layers, buffers and attached objects are equal on all ranks, and local ones are not."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.optim.swa_utils import AveragedModel
from torch.testing._internal.two_tensor import TwoTensor

import distopt.torch as dist
from sharded import adamw
from twins import assert_same_on_all_ranks, batch, mean_loss, mlp, momentum_with_decay


def normalized(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).double()
    model.register_buffer("noise", torch.randn(3))
    return model


def train(model, optimizer, steps=3):
    for step in range(steps):
        optimizer.zero_grad()
        mean_loss(model, batch(step, dist.rank())).backward()
        optimizer.step()


def assert_same_state(*modules):
    for module in modules:
        assert_same_on_all_ranks(module.state_dict().values())


def assert_differs(tensor):
    first, *others = dist.allgather_object(tensor.detach())
    assert not any(torch.equal(first, other) for other in others)


@pytest.mark.ranks(2, 3, transports=["auto", "torch"])
@pytest.mark.parametrize("shard", [False, True])
def test_the_model_starts_from_rank_0_and_stays_the_same(shard):
    model, reference = normalized(dist.rank()), normalized(0)
    model.register_buffer("unsaved", torch.tensor(dist.rank()), persistent=False)
    optimizer = dist.DistributedOptimizer(adamw(model[1:].parameters()), model, shard=shard)
    model[0].requires_grad_(False)
    assert model.unsaved == 0
    for step in range(4):
        optimizer.zero_grad()
        mean_loss(model, batch(step, dist.rank())).backward()
        optimizer.step()
        reference(torch.cat([batch(step, rank) for rank in range(dist.size())]))
        assert_same_state(model)
        torch.testing.assert_close(model[1].running_mean, reference[1].running_mean)
    assert model[1].num_batches_tracked == 4 and torch.equal(model.noise, reference.noise)


@pytest.mark.ranks(3)
def test_running_statistics_count_by_weight_and_frozen_ones_keep_their_bits():
    model = nn.Sequential(*normalized()[:3], nn.BatchNorm1d(8).double(), nn.Linear(8, 3).double())
    model[0].requires_grad_(False)
    model.float()
    reference = copy.deepcopy(model)
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), model)
    for step in range(4):
        if step == 2:
            frozen = copy.deepcopy(model[3].eval().state_dict())
        batches = [batch(step, rank, rows=3 * rank, dtype=torch.float32) for rank in range(3)]
        if dist.rank():
            optimizer.backward(mean_loss(model, batches[dist.rank()]), weight=3 * dist.rank())
        optimizer.step()
        reference(torch.cat(batches))
    assert_same_state(model)
    torch.testing.assert_close(model[1].running_mean, reference[1].running_mean)
    assert all(torch.equal(frozen[name], buffer) for name, buffer in model[3].named_buffers())


class Centred(nn.Module):
    def __init__(self, length=0):
        super().__init__()
        self.length = length
        self.register_buffer("centre", torch.zeros(6).double())
        self.register_buffer("cache", torch.zeros(0))
        self.register_buffer("last", torch.zeros(6).double(), persistent=False)

    def forward(self, inputs):
        self.centre = 0.5 * self.centre + 0.5 * inputs.mean(0)
        self.cache, self.last = torch.ones(self.length), inputs[0]
        return inputs


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "observed"])
def test_other_buffers_that_run_are_rank_0s_and_caches_are_left_alone(is_given):
    model, reference = nn.Sequential(Centred(1 + dist.rank()), mlp()), Centred()
    train(model, dist.DistributedOptimizer(adamw(model.parameters()), model if is_given else None))
    for step in range(3):
        reference(batch(step, 0))
    assert torch.equal(model[0].centre, reference.centre)
    assert len(model[0].cache) == 1 + dist.rank()
    assert_differs(model[0].last)


class Peak(nn.Module):
    """Its buffers come late, change on one rank only, and lose their common shape."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", None)
        self.register_buffer("peak", torch.zeros(()).double())

    def forward(self, inputs):
        if self.first is None:
            self.first = inputs[0].clone()
        self.peak.clamp_(min=float(dist.rank()))
        self.register_buffer("rows", inputs[:, 0].clone())
        return inputs


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "observed"])
def test_buffers_whose_changes_depend_on_the_data(is_given):
    model = nn.Sequential(Peak(), mlp())
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), model if is_given else None)
    for step in range(3):
        mean_loss(model, batch(step, dist.rank())).backward()
        optimizer.step()
        assert_same_state(model)
    mean_loss(model, batch(9, rows=2 + dist.rank())).backward()
    optimizer.step()
    assert torch.equal(model[0].first, batch(0, 0)[0]) and len(model[0].rows) == 2 + dist.rank()


@pytest.mark.ranks(2)
def test_a_rank_without_samples_adds_nothing_to_the_statistics():
    model = nn.Sequential(Centred(), normalized())
    reference = copy.deepcopy(model)
    optimizer = dist.DistributedOptimizer(adamw(model[1][3].parameters()), model)
    for step in range(3):
        inputs = batch(step) if dist.rank() else batch(step) * torch.nan
        optimizer.backward(mean_loss(model, inputs), weight=4 * dist.rank())
        optimizer.step()
        reference(batch(step))
    torch.testing.assert_close(list(model[1].buffers()), list(reference[1].buffers()))
    assert torch.equal(model[0].centre, reference[0].centre)


@pytest.mark.ranks(2)
def test_a_graph_may_outlive_the_step_that_merges_its_statistics():
    model = normalized()
    first, second = (
        dist.DistributedOptimizer(adamw(part.parameters()), model) for part in (model[3], model[:2])
    )
    for step in range(2):
        hidden = model[:3](batch(step, dist.rank()))
        model[3](hidden.detach()).square().sum().backward()
        first.step()
        hidden.square().sum().backward()
        second.step()
    assert_same_state(model)


@pytest.mark.ranks(2)
def test_frozen_parameters_that_are_named_count_too():
    model = mlp(dist.rank())
    model[0].requires_grad_(False)
    optimizer = dist.DistributedOptimizer(adamw(model[2].parameters()), model.named_parameters())
    train(model, optimizer)
    assert_same_state(model)
    assert torch.equal(model[0].weight, mlp(0)[0].weight)


@pytest.mark.ranks(2)
def test_a_process_sets_own_layers_outlast_an_earlier_wrap():
    own_set, model = [dist.add_process_set([r]) for r in range(2)][dist.rank()], mlp(dist.rank())
    trunk = dist.DistributedOptimizer(adamw(model[0].parameters()), model.named_parameters())
    head = dist.DistributedOptimizer(adamw(model[2].parameters()), process_set=own_set)
    assert torch.equal(model[2].weight, mlp(dist.rank())[2].weight)
    mean_loss(model, batch(dist.rank())).backward()
    trunk.step()
    head.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["called", "compiled", "in a compiled step", "copied"])
def test_a_model_that_is_not_given_is_kept_equal_or_refused(how):
    for seed in (0, dist.rank()):
        torch.compiler.reset()
        model = normalized(seed)
        run = {
            "compiled": torch.compile(model, backend="eager"),
            "in a compiled step": torch.compile(lambda x, m=model: m(x) + 1, backend="eager"),
        }.get(how, model)
        if how == "compiled":
            run(batch(0))
        optimizer = dist.DistributedOptimizer(adamw(model.parameters()))
        if how == "copied":
            run, optimizer = model, _ = copy.deepcopy((model, optimizer))
        if any(dist.allgather_object(seed)):
            with pytest.raises(dist.MismatchError, match="the buffer 'noise' of a Sequential"):
                train(run, optimizer, 2 if how == "copied" else 1)
        else:
            train(run, optimizer)
            assert_same_state(model)


@pytest.mark.ranks(2)
def test_other_modules_count_where_the_gradients_depend_on_them():
    def run(loss_of, other):
        model = mlp()
        optimizer = dist.DistributedOptimizer(adamw(model.parameters()))
        for step in range(2):
            loss_of(model(batch(step, dist.rank())), other)
            optimizer.step()

    def through(outputs, other):
        other(outputs).square().sum().backward()

    def beside(outputs, other):
        other(outputs.detach()).sum().backward()
        outputs.square().sum().backward()

    def on_rank_0(outputs, other):
        dist.rank() or other(outputs)
        outputs.square().sum().backward()

    def as_target(outputs, other):
        with torch.no_grad():
            target = other(outputs)
        (outputs - target).square().sum().backward()

    def after_a_baseline(outputs, other):
        dist.rank() or baseline(outputs)
        through(outputs, other)

    def own_layer():
        torch.manual_seed(dist.rank())
        return nn.Linear(3, 3).double()

    run(beside, own_layer())
    run(on_rank_0, own_layer().requires_grad_(False))
    torch.manual_seed(0)
    teacher, baseline = (nn.Linear(3, 3).double().requires_grad_(False) for _ in range(2))
    run(after_a_baseline, teacher)
    for loss_of, is_trained in (through, True), (through, False), (as_target, True):
        with pytest.raises(dist.MismatchError, match="weight 'weight' of a Linear"):
            run(loss_of, own_layer().requires_grad_(is_trained))


@pytest.mark.ranks(2)
def test_observing_leaves_no_hook_and_keeps_nothing_alive():
    gc.collect()
    model, teacher = mlp(), mlp(1).requires_grad_(False)
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()))
    teacher(batch(0))
    unused_copy = copy.deepcopy(optimizer)
    train(model, optimizer, 1)
    assert unused_copy and not nn.modules.module._global_forward_pre_hooks
    assert model[0].weight._backward_hooks is None
    if dist.rank() == 0:
        reference, teacher = weakref.ref(teacher), None
        assert reference() is None
    train(model, optimizer)
    reference, optimizer = weakref.ref(optimizer), None
    assert reference() is None


@pytest.mark.ranks(2)
def test_tensors_that_cannot_be_read_are_passed_over():
    model = mlp()
    model.register_buffer("wrapper", TwoTensor(torch.ones(99_999), torch.ones(99_999))[5:])
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model[0].unused = nn.LazyBatchNorm1d(affine=False)
    model.register_buffer("meta", torch.ones(3, device="meta"))
    model.register_buffer("strided", torch.ones(4, 4)[:, ::2])
    model.register_buffer("tiny", torch.ones(3).to(torch.float8_e4m3fn))
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), model)
    train(model, optimizer)
    model.strided[1, 1] += dist.rank()
    with pytest.raises(dist.MismatchError, match="the buffer 'strided'"):
        train(model, optimizer, 1)


class Warmup(LambdaLR):
    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("how", ["argument", "method"])
def test_attached_objects_start_from_rank_0_and_are_checked(how):
    model, rank = mlp(dist.rank()), dist.rank()
    optimizer = momentum_with_decay(model.parameters())
    scheduler, average = Warmup(optimizer, lambda step: 1 / (1 + step)), AveragedModel(model)
    scheduler.last_epoch, counts, centre = 5 + rank, {"step": 7 + rank}, torch.full((2,), rank)
    objects = [scheduler, average, counts, centre, torch.amp.GradScaler("cpu", 2.0**rank)]
    dist.DistributedOptimizer(optimizer, model, attach=objects if how == "argument" else ())
    if how == "method":
        optimizer.attach(*objects)
    assert (scheduler.last_epoch, counts, objects[-1].get_scale()) == (5, {"step": 7}, 1)
    assert not centre.any() and torch.equal(average.module[0].weight, mlp(0)[0].weight)
    for _ in range(2):
        train(model, optimizer, 1)
        scheduler.step()
        average.update_parameters(model)
        counts["stored for evaluation"] = None if rank else [torch.ones(2)]
    counts["step"] += rank
    with pytest.raises(dist.MismatchError, match="step of the attached dict"):
        train(model, optimizer, 1)
    dist.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, 1)
    if rank == 0:
        average.update_parameters(model)
    with pytest.raises(dist.MismatchError, match="of the attached AveragedModel"):
        train(model, optimizer, 1)
    with pytest.raises(TypeError, match="attach takes modules"):
        optimizer.attach(3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "observed"])
def test_join_catches_the_whole_replica_up(is_given):
    model = nn.Sequential(Centred(), normalized())
    optimizer, average, counts = adamw(model.parameters()), AveragedModel(model), {"step": 0}
    scheduler = StepLR(optimizer, 1, 0.9)
    local = [average.module[0]]
    dist.DistributedOptimizer(
        optimizer, model if is_given else None, attach=[average, counts, scheduler], local=local
    )
    for _ in range(2):
        for _ in range(1 + 2 * dist.rank()):
            train(model, optimizer, 1)
            average.update_parameters(model)
            scheduler.step()
            counts["step"] += 1
        dist.join()
        assert_same_state(model, average.module[1])
    assert counts["step"] == scheduler.last_epoch == average.n_averaged == 4 * dist.size() - 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("passes", ["one", "three", "weighted"])
@pytest.mark.parametrize("form", ["module", "name", "tensors"])
def test_local_parameters_train_as_each_ranks_own(form, passes):
    size, rank = dist.size(), dist.rank()
    model, trunk, heads = mlp(rank), mlp(0)[:2], [mlp(each)[2] for each in range(size)]
    everything = nn.ModuleList([trunk, *heads])
    local = {"module": [model[2]], "name": ["2"], "tensors": model[2].parameters()}[form]
    optimizer = dist.DistributedOptimizer(
        momentum_with_decay(model.parameters()), model, local=local, clip=dist.ClipNorm(0.3)
    )
    plain = momentum_with_decay(everything.parameters())
    for step in range(4):
        optimizer.zero_grad(set_to_none=bool(step % 2))
        plain.zero_grad()
        for number in range(3 if passes == "three" else 1):
            loss = mean_loss(model, batch(step, number, rank))
            optimizer.backward(loss, weight=1 + rank) if passes == "weighted" else loss.backward()
            for each, head in enumerate(heads):
                share = (1 + each) / sum(range(size + 1)) if passes == "weighted" else 1 / size
                (
                    share * mean_loss(nn.Sequential(trunk, head), batch(step, number, each))
                ).backward()
        nn.utils.clip_grad_norm_(everything.parameters(), 0.3)
        optimizer.step()
        plain.step()
        if step == 1:
            dist.broadcast_optimizer_state(optimizer, 0)
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    expected = [*trunk.parameters(), *heads[rank].parameters()]
    torch.testing.assert_close(list(model.parameters()), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.ranks(2)
def test_local_buffers_settings_and_layers_of_a_plain_optimizer():
    model = normalized(dist.rank())
    optimizer = adamw(model[:2].parameters())
    optimizer.param_groups[0]["note"] = dist.rank()
    local = [model[1].running_mean, "noise", model[3], "note"]
    dist.DistributedOptimizer(optimizer, model, local=local)
    train(model, optimizer)
    assert optimizer.param_groups[0]["note"] == dist.rank()
    for tensor in (model[1].running_mean, model.noise, model[3].weight):
        assert_differs(tensor)
    assert_same_on_all_ranks([model[1].running_var, model[0].weight])


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"local": ["hed"]}, ValueError, "local has the name 'hed'"),
        ({"local": [3]}, TypeError, "local takes modules, tensors and names, not int"),
        ({"local": ["0", "2"]}, ValueError, "leave it unwrapped"),
        ({"local": ["0"], "shard": True}, ValueError, "cannot hold local ones"),
        ({"attach": "scheduler"}, TypeError, "attach takes modules"),
    ],
)
def test_bad_arguments_leave_the_optimizer_plain(options, error, message):
    model = mlp()
    optimizer = adamw(model.parameters())
    with pytest.raises(error, match=message):
        dist.DistributedOptimizer(optimizer, model, **options)
    assert type(optimizer) is torch.optim.AdamW


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard", [False, True])
def test_fused_adam_swa_keeps_the_averaged_models_buffers_current(shard):
    model = normalized(dist.rank())
    averaged = copy.deepcopy(model)
    lists = model.parameters(), None, averaged.parameters(), 0.5
    optimizer = dist.FusedAdamSWA(*lists, model=model, swa_model=averaged)
    model, averaged, optimizer = copy.deepcopy((model, averaged, optimizer))
    for each in (model, averaged):
        each.float().double()  # which replaces the buffers, as a move to another device does
    dist.DistributedOptimizer(optimizer, model, shard=shard)
    inputs = torch.ones(2, model[0].in_features, dtype=torch.float64)
    for make_whole in (optimizer.state_dict, optimizer.gather_averages):
        train(model, optimizer)
        if shard:
            with pytest.raises(dist.DistoptError, match="gather_averages"):
                averaged.eval()(inputs)
        make_whole()
        assert_same_on_all_ranks([averaged.eval()(inputs)])
    assert_same_state(model, averaged)
    whole = copy.deepcopy(averaged.state_dict())
    train(model, optimizer)
    for each in (copy.deepcopy(averaged), averaged):
        each.load_state_dict(whole)
        assert_same_on_all_ranks([each(inputs)])
    train(model, optimizer)
    assert (
        all(map(torch.equal, model.buffers(), averaged.buffers())) and model[1].running_mean.any()
    )
    with pytest.raises(ValueError, match=r"but swa_model has \[\]"):
        dist.FusedAdamSWA(model.parameters(), None, None, 0.5, model=model, swa_model=nn.Tanh())


@pytest.mark.ranks(2)
def test_the_averaged_models_buffers_follow_a_join_and_a_load():
    def build():
        averaged = copy.deepcopy(model := normalized())
        lists = model.parameters(), None, averaged.parameters(), 0.5
        return model, averaged, dist.FusedAdamSWA(*lists, model=model, swa_model=averaged)

    model, averaged, optimizer = build()
    train(model, dist.DistributedOptimizer(optimizer, model), 1 + 2 * dist.rank())
    dist.join()
    assert_same_state(averaged)
    assert averaged[1].num_batches_tracked == 3
    _, resumed, fresh = build()
    fresh.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(resumed.state_dict(), averaged.state_dict(), rtol=0, atol=0)
