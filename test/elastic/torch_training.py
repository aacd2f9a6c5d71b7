"""Trains a model in each way that the optimizer has, all in one state. The reference has neither
distopt's optimizer nor its sampler."""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

import distopt.torch as dist
from elastic.support import has_had_enough, note_start

SAMPLES, BATCH = 50, 16  # so an epoch's last batch has fewer samples than there are ranks
_generator = torch.Generator().manual_seed(0)
X = torch.randn(SAMPLES, 5, generator=_generator, dtype=torch.float64)
Y = torch.randn(SAMPLES, 1, generator=_generator, dtype=torch.float64)

_WAYS = {
    "plain": (lambda params: torch.optim.SGD(params, 0.02, momentum=0.9), {}),
    "scaled": (
        lambda params: torch.optim.Adam(params, 0.01, eps=1e-3),
        {"loss_scale": dist.LossScale(4.0, 3), "clip": dist.ClipNorm(0.5)},
    ),
    "in parts": (lambda params: torch.optim.AdamW(params, 0.01, eps=1e-3), {"shard": True}),
    "by owners": (lambda params: torch.optim.RMSprop(params, 0.003, eps=1e-2), {"shard": True}),
}


class Learner:
    def __init__(self, way, seed, is_wrapped):
        make, self.options = _WAYS[way]
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.model[0].bias.requires_grad_(False)
        self.optimizer, self.average = make(self.model.parameters()), AveragedModel(self.model)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 9, 15], 0.7)
        if is_wrapped:
            attached = [self.scheduler, self.average]
            dist.DistributedOptimizer(self.optimizer, self.model, attach=attached, **self.options)

    def loss(self, inputs, targets):
        return nn.functional.mse_loss(self.model(inputs), targets)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.average.update_parameters(self.model)

    def result(self):
        return copy.deepcopy([self.model.state_dict(), self.average.state_dict()])


def make_state(**options):
    dist.init()
    # Only rank 0 of the first ranks has the seed that counts.
    seed = 0 if (dist.rank() == 0 and not _has_begun()) else 1 + dist.rank()
    learners = {way: Learner(way, seed, True) for way in _WAYS}
    sampler = dist.BatchSampler(SAMPLES, dist.plan_batches(BATCH, 3), seed=5)
    models = {way: each.model for way, each in learners.items()}
    optimizers = [each.optimizer for each in learners.values()]
    return dist.elastic.TorchState(models, optimizers, sampler=sampler, step=0, **options), learners


@dist.elastic.run
def train(state, learners, steps=None, at=lambda place, step: None):
    note_start(state.step)
    loader = DataLoader(TensorDataset(X, Y), batch_sampler=state.sampler)
    is_over = state.step == steps
    while not is_over:
        for micro_batches in state.sampler.steps(loader):
            for way, learner in learners.items():
                for inputs, targets in micro_batches:
                    learner.optimizer.backward(learner.loss(inputs, targets), len(targets))
                at(f"before the step {way}", state.step)
                learner.update()
            state.step += 1
            at("before the commit", state.step)
            state.commit()
            at("after the commit", state.step)
            if is_over := state.step == steps or (steps is None and has_had_enough()):
                break
    if dist.rank() == 0:
        results = {way: each.result() for way, each in learners.items()}
        torch.save([state.step, learners["scaled"].optimizer.loss_scale, results], "result.pt")


def assert_undisturbed(folder, steps=None):
    made, scale, results = torch.load(folder / "result.pt")
    assert made == (steps or made) > 0 and scale == min(4.0 * 2.0 ** min(made // 3, 200), 2.0**126)
    for way, result in results.items():
        learner, batches = Learner(way, 0, False), _batches()
        for _ in range(made):
            learner.loss(X[own := next(batches)], Y[own]).backward()
            if "clip" in learner.options:
                nn.utils.clip_grad_norm_(learner.model.parameters(), 0.5)
            learner.update()
        torch.testing.assert_close(result, learner.result(), rtol=1e-6, atol=1e-7)


def _batches():
    for epoch in range(10**9):
        order = np.random.RandomState(np.array([0, 5, 0, epoch], np.uint32)).permutation(SAMPLES)
        yield from np.split(order, range(BATCH, SAMPLES, BATCH))


def _has_begun():
    return Path("starts").exists() or Path("run").exists()
