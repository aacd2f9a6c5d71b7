"""One way to give gradients to each framework's optimizer, so that a test runs on all of them."""

import copy
import importlib

import numpy as np
import pytest

import distopt
from keras_kits import BACKENDS, arrays, kit_of, times
from lossy_references import DECAY, LR, start

KINDS = {"pytorch": None, "optax": "jax", **BACKENDS}
QUICK = ("pytorch", "optax", "tensorflow")


def on_each(*quick, of=tuple(KINDS)):
    """Only `--full` adds the rest. The module's `ranks` mark gives the sizes."""
    cases = []
    for kind in of:
        marks = [pytest.mark.ranks(env={"KERAS_BACKEND": KINDS[kind]})] if KINDS[kind] else []
        cases.append(pytest.param(kind, marks=marks + [pytest.mark.full] * (kind not in quick)))
    return pytest.mark.parametrize("kind", cases)


def learner_of(kind, **settings):
    return {"pytorch": PyTorch, "optax": Optax}.get(kind, Keras)(kind, **settings)


class Learner:
    def step_with_decay(self, gradients, items=None):
        self.step([g + DECAY * w for g, w in zip(gradients, self.weights(), strict=True)], items)

    def is_same_on_all_ranks(self):
        return (
            len(set(distopt.allgather_object(b"".join(map(np.ndarray.tobytes, self.weights())))))
            == 1
        )


class PyTorch(Learner):
    def __init__(self, kind, accumulate=1, **settings):
        self.torch, self.passes, self.accumulate = importlib.import_module("torch"), 0, accumulate
        self.params = self.torch.nn.ParameterList(map(self.torch.tensor, start()))
        self.optimizer = importlib.import_module("distopt.torch").DistributedOptimizer(
            self.torch.optim.SGD(self.params, LR), backward_passes_per_step=accumulate, **settings
        )

    def step(self, gradients, items=None):
        pairs = zip(self.params, gradients, strict=True)
        self.optimizer.backward(sum((p * self.torch.tensor(g)).sum() for p, g in pairs), items)
        self.passes += 1
        if self.passes % self.accumulate == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def weights(self):
        return [param.numpy(force=True).copy() for param in self.params]

    def merge(self):
        self.optimizer.merge()

    def save(self):
        return copy.deepcopy((self.weights(), self.optimizer.state_dict()))

    def load(self, saved):
        for param, values in zip(self.params, saved[0], strict=True):
            param.data.copy_(self.torch.tensor(values))
        self.optimizer.load_state_dict(saved[1])

    @staticmethod
    def elastic_state(learners, **values):
        models, optimizers = zip(*((each.params, each.optimizer) for each in learners), strict=True)
        make = importlib.import_module("distopt.torch").elastic.TorchState
        return make(list(models), list(optimizers), **values)


class Optax(Learner):
    def __init__(self, kind, **settings):
        self.jax, optax = importlib.import_module("jax"), importlib.import_module("optax")
        self.dist = importlib.import_module("distopt.jax")
        optimizer = self.dist.DistributedOptimizer(optax.sgd(LR), **settings)
        params = list(map(self.jax.numpy.asarray, start()))
        self.home, self.name = self, "both"  # where the params and the state are kept
        self.both = params, optimizer.init(params)

        @self.jax.jit
        def step(params, state, gradients, items):
            scaled = [state.loss_scale * each for each in gradients]
            updates, state = optimizer.update(scaled, state, params, weight=items)
            return optax.apply_updates(params, updates), state

        self._step = step

    def step(self, gradients, items=None):
        self.keep(self._step(*self.kept(), gradients, items))

    def kept(self):
        return getattr(self.home, self.name)

    def keep(self, both):
        setattr(self.home, self.name, self.jax.block_until_ready(both))

    def weights(self):
        return list(map(np.array, self.kept()[0]))

    def merge(self):
        self.keep(self.dist.merge(self.kept()))

    def save(self):
        return self.jax.tree.map(np.array, self.kept())

    def load(self, saved):
        self.keep(self.jax.tree.map(self.jax.numpy.asarray, saved))

    @staticmethod
    def elastic_state(learners, **values):
        trees = {f"learner_{i}": each.kept() for i, each in enumerate(learners)}
        state = importlib.import_module("distopt.jax").elastic.JaxState(**trees, **values)
        for name, learner in zip(trees, learners, strict=True):
            learner.home, learner.name = state, name
        return state


class Keras(Learner):
    def __init__(self, kind, mode="xla", **settings):
        self.kit = kit = kit_of(kind)
        self.variables = [kit.variable(each, "float32", f"v{i}") for i, each in enumerate(start())]
        self.optimizer = importlib.import_module("distopt.keras").DistributedOptimizer(
            kit.optimizers.SGD(LR), **settings
        )
        stepper = kit.scaled_stepper if "loss_scale" in settings else kit.stepper
        self._step = stepper(self.optimizer, self.variables, *kit.modes(mode))

    def step(self, gradients, items=None):
        self._step(times(gradients, 1), **({} if items is None else {"weight": float(items)}))

    def weights(self):
        return arrays(self.variables)

    def merge(self):
        self.optimizer.merge()

    @staticmethod
    def elastic_state(learners, **values):
        model = learners[0].kit.layers.Layer()
        model.held, model.built = [each.variables for each in learners], True
        for i, each in enumerate(learners):
            each.optimizer.build(each.variables)
            values[f"optimizer_{i}"] = each.optimizer
        return importlib.import_module("distopt.keras").elastic.KerasState(model, **values)
