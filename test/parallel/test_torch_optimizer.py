"""The wrapped optimizer makes the update of one process, and stays the optimizer that it was."""

import copy
import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import Twins, assert_equal_models, assert_same_on_all_ranks, batch, mean_loss, mlp

ALL_DENSE = sorted(
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type)
    and issubclass(value, torch.optim.Optimizer)
    and name not in ("Optimizer", "SparseAdam", "LBFGS", "Muon")
)


@pytest.mark.ranks
def test_every_optimizer_equals_one_process():
    for name in ALL_DENSE:
        twins = Twins(make=lambda params, name=name: getattr(torch.optim, name)(params, lr=0.01))
        assert isinstance(twins.optimizer, getattr(torch.optim, name))
        twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_fused_and_foreach_forms(name, kind):
    Twins(make=lambda params: getattr(torch.optim, name)(params, lr=0.01, **{kind: True})).train()


@pytest.mark.ranks(3)
def test_muon():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 3, bias=False)).double()
    Twins(model, torch.optim.Muon).train()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_branches_on_the_whole_loss(line_search):
    twins = Twins(make=lambda p: torch.optim.LBFGS(p, 0.5, max_iter=4, line_search_fn=line_search))

    def closure_for(model, optimizer, ranks):
        def closure():
            optimizer.zero_grad()
            loss = sum(twins.loss(model, rank) for rank in ranks) / len(ranks)
            loss.backward()
            return loss

        return closure

    for _ in range(2):
        loss = twins.optimizer.step(closure_for(twins.model, twins.optimizer, [dist.rank()]))
        expected = twins.plain.step(closure_for(twins.reference, twins.plain, range(dist.size())))
        assert float(loss) == pytest.approx(expected.item(), rel=1e-10)
    twins.check()


@pytest.mark.ranks
def test_gradients_are_reduced_when_backward_returns():
    twins = Twins()
    twins.backward()
    twins.check_gradients()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex128])
def test_gradient_is_the_mean_rounded_once(dtype):
    param = nn.Parameter(torch.ones(70, dtype=dtype))
    optimizer = dist.DistributedOptimizer(torch.optim.SGD([param], lr=0.1))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    torch.manual_seed(1)
    local = torch.randn(dist.size(), 70, dtype=wide).to(dtype)
    param.backward(local[dist.rank()])
    expected = local.to(wide).mean(0).to(dtype)
    exact = {"rtol": 0, "atol": 0} if dtype.itemsize == 2 else {}
    torch.testing.assert_close(param.grad, expected, **exact)
    optimizer.step()
    assert_same_on_all_ranks([param])


@pytest.mark.ranks(2, 3)
def test_sum():
    twins = Twins(op=dist.Sum)
    for _ in range(3):
        twins.zero_grad()
        twins.loss(twins.model, dist.rank()).backward()
        sum(twins.loss(twins.reference, rank) for rank in range(dist.size())).backward()
        twins.optimizer.synchronize()
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
def test_predivide_changes_only_the_range():
    Twins(gradient_predivide_factor=3.0).train()
    param = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([param])
    optimizer = dist.DistributedOptimizer(optimizer, gradient_predivide_factor=4.0)
    param.backward(torch.full((3,), 3e38))
    torch.testing.assert_close(param.grad, torch.full((3,), 3e38))


@pytest.mark.ranks(2)
def test_compression_rounds_what_travels():
    param = nn.Parameter(torch.zeros(50))
    optimizer = torch.optim.SGD([param])
    optimizer = dist.DistributedOptimizer(optimizer, compression=dist.Compression.bf16)
    torch.manual_seed(0)
    local = torch.randn(2, 50)
    param.backward(local[dist.rank()])
    assert torch.equal(param.grad, local.bfloat16().float().mean(0).bfloat16().float())


@pytest.mark.ranks(2)
def test_state_that_a_rank_has_is_overwritten_where_it_lies():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    mean_loss(model, batch(dist.rank())).backward()
    optimizer.step()
    moment = optimizer.state[model[0].weight]["exp_avg"]
    expected = dist.broadcast(moment, 0)
    dist.DistributedOptimizer(optimizer)
    assert optimizer.state[model[0].weight]["exp_avg"] is moment and torch.equal(moment, expected)


@pytest.mark.ranks(2, 3)
def test_ranks_start_from_rank_0():
    model = mlp(seed=dist.rank())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (dist.rank() + 1))
    if dist.rank() == 0:
        mean_loss(model, batch(0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    group = optimizer.param_groups[0]
    assert dist.DistributedOptimizer(optimizer) is optimizer

    twins = Twins(make=lambda params: torch.optim.Adam(params, lr=0.1))
    mean_loss(twins.reference, batch(0)).backward()
    twins.plain.step()
    twins.model, twins.optimizer = model, optimizer
    assert group is optimizer.param_groups[0] and group["lr"] == 0.1
    twins.train()


@pytest.mark.ranks(2)
def test_different_weights_are_refused_without_a_broadcast():
    twins = Twins(mlp(seed=dist.rank()), broadcast=False)
    twins.backward()
    with pytest.raises(dist.MismatchError, match=r"the weight '0\.weight' differs"):
        twins.step()


@pytest.mark.ranks(2, 3)
def test_broadcast_parameters_includes_buffers():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        for _ in range(seed + 1):
            model(torch.randn(4, 2, 3, 3))
        return model

    model = build(dist.rank())
    if dist.rank() == 0:
        model.to(memory_format=torch.channels_last)
    dist.broadcast_parameters(model.state_dict(), root_rank=1)
    torch.testing.assert_close(model.state_dict(), build(1).state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2, 3)
def test_a_checkpoint_loaded_on_one_rank_reaches_all():
    def make(params):
        return torch.optim.AdamW(params, lr=0.1, amsgrad=True)

    first = Twins(make=make)
    first.train()
    file = io.BytesIO()
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file)

    resumed = Twins(mlp(seed=5), make)
    if dist.rank() == 1:
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        resumed.model.load_state_dict(weights)
        resumed.optimizer.load_state_dict(state)
    dist.broadcast_parameters(resumed.model.named_parameters(), 1)
    dist.broadcast_optimizer_state(resumed.optimizer, 1)
    resumed.reference, resumed.plain = first.reference, first.plain
    resumed.train()
    assert resumed.optimizer.state_dict().keys() == first.plain.state_dict().keys()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("made", ["before wrapping", "after wrapping"])
def test_schedulers_carry_on_across_a_reload(made):
    twins = Twins()
    twins.model = mlp()
    twins.optimizer = torch.optim.SGD(twins.model.parameters(), 0.1, 0.9, weight_decay=0.01)
    if made == "after wrapping":
        dist.DistributedOptimizer(twins.optimizer)
    schedulers = [
        torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (twins.optimizer, twins.plain)
    ]
    if made == "before wrapping":
        dist.DistributedOptimizer(twins.optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            twins.train(1)
            twins.optimizer.load_state_dict(twins.optimizer.state_dict())
            for scheduler in schedulers:
                scheduler.step()
    assert twins.optimizer.param_groups[0]["lr"] == 0.1 / 8


@pytest.mark.ranks(2)
def test_step_hooks_run_once_and_see_reduced_gradients():
    twins = Twins(backward_passes_per_step=3)
    calls = []
    twins.optimizer.register_step_pre_hook(lambda *_: calls.append(twins.check_gradients()))
    twins.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train(2)
    assert calls == [None, "after"] * 2


@pytest.mark.ranks(2)
def test_a_subclass_keeps_its_methods_and_arguments():
    class Signed(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self._window = self._update = self._options = -1

        @torch.no_grad()
        def step(self, *, size=0.01):
            for param in self.param_groups[0]["params"]:
                param += self._window * self._update * self._options * size * param.grad.sign()
            return size

    twins = Twins(make=Signed)
    twins.backward()
    assert twins.optimizer.step(size=0.5) == twins.plain.step(size=0.5)
    twins.train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_stays_distributed(clone):
    twins = Twins(backward_passes_per_step=2, op=dist.Average)
    twins.train()
    if dist.rank() == 0:
        clone((twins.model, twins.optimizer))
    twins.model, twins.optimizer = clone((twins.model, twins.optimizer))
    assert isinstance(twins.optimizer, dist.DistributedOptimizer)
    twins.train()


@pytest.mark.ranks(2)
def test_a_copied_or_saved_model_does_not_communicate():
    twins = Twins()
    if dist.rank() == 0:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.save(twins.model, io.BytesIO())
        mean_loss(copy.deepcopy(twins.model), batch(0)).backward()
    twins.train()


@pytest.mark.ranks(2)
def test_a_dropped_optimizer_lets_go_of_the_model():
    twins = Twins()
    twins.optimizer.attach(torch.optim.lr_scheduler.StepLR(twins.optimizer, 9))
    twins.train(1)
    model, alive = twins.model, weakref.ref(twins.optimizer)
    del twins
    gc.collect()
    assert alive() is None
    model.zero_grad()
    if dist.rank() == 0:
        mean_loss(model, batch(0)).backward()
    param = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert param() is None


@pytest.mark.ranks(2)
def test_a_new_optimizer_takes_over_from_one_that_is_still_alive():
    twins = Twins(op=dist.Sum)
    former = twins.optimizer
    twins.optimizer = dist.DistributedOptimizer(torch.optim.Adam(twins.model.parameters()))
    twins.plain = torch.optim.Adam(twins.reference.parameters())
    twins.train()
    with pytest.raises(dist.DistoptError, match="shares parameters with one that was wrapped"):
        former.step()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"backward_passes_per_step": 0}, ValueError, "backward_passes_per_step"),
        ({"backward_passes_per_step": 1.5}, TypeError, "backward_passes_per_step"),
        ({"op": "sum"}, TypeError, "op must be"),
        ({"gradient_predivide_factor": 0}, ValueError, "gradient_predivide_factor"),
        ({"gradient_predivide_factor": 2, "op": dist.Sum}, ValueError, "needs op=Average"),
        ({"compression": "fp16"}, TypeError, "compression"),
        ({"named_parameters": [nn.Parameter(torch.ones(1))]}, ValueError, r"\(name, parameter\)"),
        ({"named_parameters": []}, ValueError, "lacks the optimizer's parameter 0"),
        ({"named_parameters": [("a", None), ("a", None)]}, ValueError, "'a' more than once"),
        ({"process_set": [0]}, TypeError, "process_set"),
        ({"process_set": dist.ProcessSet([0])}, ValueError, "never added"),
        ({"num_groups": -1}, ValueError, "num_groups"),
        ({"groups": "two"}, TypeError, "groups"),
        ({"groups": [torch.ones(2)]}, ValueError, "list of lists of parameters"),
        ({"groups": [["0.weight"]]}, ValueError, "list of lists of parameters"),
        ({"op": dist.Adasum, "shard": True}, ValueError, "Adasum.*shard"),
        ({"clip": 1.0}, TypeError, r"ClipNorm\(1.0\)"),
        ({"loss_scale": "auto"}, ValueError, "loss_scale must be"),
        ({"loss_scale": 0}, ValueError, "loss_scale must be positive"),
        ({"loss_scale": True}, TypeError, "loss_scale must be"),
        ({"loss_scale": 8, "op": dist.Sum}, ValueError, "needs op=Average"),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(options, error, text):
    optimizer = torch.optim.SGD(mlp().parameters())
    with pytest.raises(error, match=text):
        dist.DistributedOptimizer(optimizer, **options)
    assert type(optimizer) is torch.optim.SGD


@pytest.mark.ranks(1)
def test_only_a_plain_optimizer_can_be_wrapped():
    with pytest.raises(TypeError, match="not Sequential"):
        dist.DistributedOptimizer(mlp())
    with pytest.raises(ValueError, match="only once"):
        dist.DistributedOptimizer(Twins().optimizer)


@pytest.mark.ranks(2, 3)
def test_different_models_are_refused_by_name():
    torch.manual_seed(dist.rank())
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(*((2, 3) if dist.rank() else (3, 2))))
    before = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(
        dist.MismatchError, match=r"shape of '1.weight': \(2, 3\) on rank 0; \(3, 2"
    ):
        dist.DistributedOptimizer(optimizer, model.named_parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    Twins().train(1)


@pytest.mark.ranks(2)
def test_different_clips_are_refused():
    twins = Twins(clip=dist.ClipNorm(1.0 + dist.rank()))
    with pytest.raises(dist.MismatchError, match=r"max_norm=1.0.* on rank 0;.*max_norm=2.0"):
        twins.backward()
    assert_equal_models(twins.model, twins.reference)


@pytest.mark.ranks(2)
def test_a_rank_with_more_batches_is_told_why_it_cannot_go_on():
    twins = Twins()
    twins.train(1)
    if dist.rank() == 1:
        dist.shutdown()
        return
    with pytest.raises(dist.DistoptError, match=r"rank 1 .* exited.*same number of batches"):
        twins.train(1)
