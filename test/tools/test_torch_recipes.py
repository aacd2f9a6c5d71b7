"""The manual's recipes for PyTorch and NumPy, against one process where they promise that."""

import copy
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import distopt
import distopt.torch as dist
from manual import recipe, recipes, run

pytestmark = pytest.mark.full

X = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
Y = (X.sum(1) > 0).long()
DATASET = TensorDataset(X, Y)
KNOWN = {"torch": torch, "dist": dist, "distopt": distopt, "DataLoader": DataLoader}
GIVEN = {**KNOWN, "dataset": DATASET, "loss_fn": cross_entropy, "epochs": 2}


def fresh():
    torch.manual_seed(0)
    model = nn.Linear(8, 2)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}


def one_process(batches, before_step=lambda model: None):
    model, optimizer = fresh().values()
    for rows in batches:
        optimizer.zero_grad()
        cross_entropy(model(X[rows]), Y[rows]).backward()
        before_step(model)
        optimizer.step()
    return model


def two_epochs():
    sampler = dist.BatchSampler(DATASET, dist.plan_batches(256, 256, world_size=1), rank=0)
    return [rows for [rows] in [*sampler.steps(), *sampler.steps()]]


def own_rows():
    return slice(dist.rank(), None, dist.size())


def stepper(names):
    def train_step(rows):
        names["optimizer"].zero_grad()
        cross_entropy(names["model"](X[rows]), Y[rows]).backward()
        names["optimizer"].step()

    return train_step


def assert_alike(model, expected, **tolerances):
    assert_close(model.state_dict(), expected.state_dict(), **tolerances)


@pytest.mark.ranks(3)
def test_accumulating_saving_and_resuming(tmp_path):
    names = run(recipe("accumulation", 0), **GIVEN, **fresh())
    assert_alike(names["model"], one_process(two_epochs()))

    os.chdir(tmp_path)
    run(recipe("checkpoints", 0), **names)
    dist.barrier()
    later = run(recipe("accumulation", 0), **GIVEN | {"epochs": 0}, **fresh())
    parts = {name: later[name] for name in ("model", "optimizer", "sampler")}
    run(recipe("checkpoints", 1), **KNOWN, parts=parts)
    assert_alike(later["model"], names["model"], rtol=0, atol=0)
    assert later["sampler"].epoch == 2
    assert_close(later["optimizer"].state_dict()["state"], names["optimizer"].state_dict()["state"])


@pytest.mark.ranks(2)
def test_finding_the_limit():
    def model(inputs):
        if len(inputs) > 40 + dist.rank():
            raise torch.OutOfMemoryError
        return layer(inputs)

    layer = fresh()["model"]
    model.zero_grad = layer.zero_grad
    plan = run(recipe("accumulation", 1), **KNOWN, model=model, longest_sample=X[0])["plan"]
    assert plan.passes == 4 and layer.weight.grad is None


@pytest.mark.ranks(2)
def test_weights_in_lightning(tmp_path):
    import lightning as L

    from distopt.torch.lightning import DistoptStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.sgd = fresh().values()

        def training_step(self, batch):
            return {"loss": cross_entropy(self.layer(batch[0]), batch[1]), "tokens": len(batch[1])}

        def configure_optimizers(self):
            return self.sgd

    os.chdir(tmp_path)
    names = run(recipe("accumulation", 2), **GIVEN, L=L, DistoptStrategy=DistoptStrategy)
    names["trainer"].fit_loop.max_epochs = 2
    names["trainer"].fit(module := Module(), names["loader"])
    assert_alike(module.layer, one_process(two_epochs()))


@pytest.mark.ranks(2)
def test_saving_when_stopped():
    def train():
        raise KeyboardInterrupt

    saved = []
    run(recipe("checkpoints", 3), **KNOWN, train=train, save=lambda: saved.append(dist.rank()))
    assert dist.allgather_object(saved) == [[0], []]


@pytest.mark.ranks(3)
def test_evaluating():
    model = fresh()["model"]
    metrics = run(recipe("evaluation", 0), **GIVEN, model=model, held_out=DATASET)["metrics"]
    assert metrics["loss"] == pytest.approx(cross_entropy(model(X), Y).item())
    assert metrics["accuracy"] == pytest.approx((model(X).argmax(1) == Y).float().mean().item())


@pytest.mark.ranks(2)
def test_mixed_precision_and_a_clip_of_ones_own():
    batch = {"inputs": X[own_rows()] * 4, "labels": Y[own_rows()], "device": "cpu"}
    names = run(recipe("mixed-precision", 0), **GIVEN, **fresh(), **batch)
    while not run(recipe("mixed-precision", 1), **names)["optimizer"].stepped:
        names["optimizer"].zero_grad()
    expected, optimizer = fresh().values()
    cross_entropy(expected(X * 4), Y).backward()
    assert nn.utils.clip_grad_norm_(expected.parameters(), 1.0) > 1
    optimizer.step()
    assert_alike(names["model"], expected, rtol=0, atol=1e-3)  # float16's rounding

    def normalize(model):
        norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
        for param in model.parameters():
            param.grad /= norm

    names, clip = fresh(), run(recipe("mixed-precision", 2), **KNOWN)["Normalize"]()
    names["optimizer"] = dist.DistributedOptimizer(names["optimizer"], names["model"], clip=clip)
    stepper(names)(own_rows())
    assert_alike(names["model"], one_process([slice(None)], normalize))


@pytest.mark.ranks(2)
def test_the_replica_and_carrying_on_after_a_mismatch():
    names = fresh()
    torch.manual_seed(dist.rank())
    model, teacher, averaged = names["model"], nn.Linear(8, 2), nn.Linear(8, 2)
    model.probe = nn.Linear(8, 2)
    names = run(recipe("replica", 0), **KNOWN, **names, teacher=teacher, averaged_model=averaged)

    def differs(layer):
        return not torch.equal(*dist.allgather(layer.bias.detach()[None]))

    assert [differs(layer) for layer in (teacher, averaged, model.probe)] == [False, False, True]
    before = copy.deepcopy(model.bias.data)
    model.bias.data += dist.rank()
    run(recipe("replica", 1), **names, train_step=stepper(names), batch=own_rows())
    assert torch.equal(model.bias, before)
    stepper(names)(own_rows())
    assert_close(model.weight, one_process([slice(None)]).weight)


@pytest.mark.ranks(2)
def test_synchronized_batch_normalisation():
    model, expected = (nn.Sequential(nn.BatchNorm1d(8)) for _ in range(2))
    run(recipe("replica", 2).splitlines()[0], **KNOWN, model=model)
    assert_close(model(X[own_rows()]), expected(X)[own_rows()])


@pytest.mark.ranks(2)
def test_uneven_data():
    names = fresh()
    names["optimizer"] = dist.DistributedOptimizer(names["optimizer"], names["model"])
    loader = [own_rows(), slice(100)][: 1 + dist.rank()]
    names = run(
        recipe("uneven-data", 0), **GIVEN, **names, loader=loader, train_step=stepper(names)
    )
    assert names["last"] == 1
    assert_alike(names["model"], one_process([slice(None), slice(100)] * 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("code", [recipe("slow-links", 0), recipe("clusters", 0)], ids=["8", "16"])
def test_compression_stays_near_the_exact_updates(code):
    names = run(code, **KNOWN, **fresh())
    for _ in range(5):
        stepper(names)(own_rows())
    assert_alike(names["model"], one_process([slice(None)] * 5), rtol=0, atol=0.01)


@pytest.mark.ranks(2)
def test_hosts_train_apart_and_end_with_one_model():
    code = recipe("slow-links", 1).replace("...", "stepper(globals())(batch)")
    model = run(code, **KNOWN, **fresh(), loader=[own_rows()] * 60, stepper=stepper)["model"]
    assert torch.equal(*dist.allgather(model.weight.detach()[None]))
    assert (model(X).argmax(1) == Y).float().mean() > 0.95


@pytest.mark.ranks(2)
def test_an_elastic_state_and_its_checkpoints(tmp_path):
    def parts():
        model, optimizer = fresh().values()
        optimizer = dist.DistributedOptimizer(optimizer, model)
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)
        loss_of = lambda inputs, labels: cross_entropy(model(inputs), labels)  # noqa: E731
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss_of": loss_of}

    names = run(recipe("elastic", 0), **GIVEN, **parts())
    assert names["state"].step == 4
    assert_alike(names["model"], one_process(two_epochs()))

    os.chdir(tmp_path)
    for again in names, run(recipe("elastic", 0), **GIVEN | {"epochs": 0}, **parts()):
        dist.elastic.run(lambda state: state.commit())(run(recipe("elastic", 3), **again)["state"])
        assert again["sampler"].epoch == 2
    if dist.rank() == 0:
        run(recipe("elastic", 4), **KNOWN)
        assert_close(load_file("model.safetensors"), dict(again["model"].state_dict()))


@pytest.mark.ranks(2)
def test_the_first_lines_on_gpus():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(8, 2)

        def cuda(self):
            return super().cuda() if torch.cuda.is_available() else self

    torch.manual_seed(dist.rank())
    model = run(recipe("gpus", 0), **KNOWN, Model=Model)["model"]
    assert torch.equal(*dist.allgather(model.weight.detach()[None]))


def test_collectives(jobs):
    checks = [
        "assert mean == 1.5 and rows.shape == (10, 3) and config == {'lr': 0.1}",
        "assert total == 2 + 2 * (distopt.rank() % 2)\ndistopt.shutdown()",
        "assert distopt.size() == 2 and distopt.rank() == MPI.COMM_WORLD.rank // 2",
    ]
    program = "\n".join(map("".join, zip(recipes("collectives"), checks, strict=True)))
    assert jobs.run(program, 4).status == 0


def test_the_backend_of_torch_distributed(jobs):
    outcome = jobs.run(recipe("torch-distributed", 0) + "print('sum', model.module.bias.grad)")
    first, second = (line for line in outcome.output.splitlines() if line.startswith("sum"))
    assert outcome.status == 0 and first == second


def test_launching_a_function(jobs):
    outcome = jobs.run(recipe("launchers", 0), None)
    assert outcome.status == 0 and f"{[np.mean([0, 0.1]).item()] * 2}" in outcome.output
