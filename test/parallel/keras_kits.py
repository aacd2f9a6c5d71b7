"""One way to drive each family of Keras optimizers, so that every test runs on all of them."""

import contextlib
import functools
import importlib
import zlib

import numpy as np
import pytest

import distopt

BACKENDS = {
    "tensorflow": "tensorflow",
    "torch": "torch",
    "jax": "jax",
    "tf_keras": "tensorflow",
    "legacy": "tensorflow",
}
KERAS3 = ("tensorflow", "torch", "jax")
TF_KERAS = ("tf_keras", "legacy")
ON_TENSORFLOW = ("tensorflow", *TF_KERAS)
SHAPES = [(3, 2), (2,), ()]


def families(*names):
    """Runs a test for these families, or all. The module's `ranks` mark gives the sizes.

    Of more than three, its name picks two, and only `--full` adds the rest.
    """
    names = names or tuple(BACKENDS)

    def mark(test):
        turn = zlib.crc32(test.__name__.encode())
        quick = names if len(names) <= 3 else [names[(turn + i) % len(names)] for i in (0, 2)]
        return sampled(*quick, of=names)(test)

    return mark


def sampled(*quick, of=tuple(BACKENDS)):
    """Only `--full` adds the rest of the families that the test is written for."""
    rest = pytest.mark.skipif("not config.option.full", reason="the other families need --full")
    cases = [
        pytest.param(
            name,
            marks=[pytest.mark.ranks(env={"KERAS_BACKEND": BACKENDS[name]})]
            + [rest] * (name not in quick),
        )
        for name in of
    ]
    return pytest.mark.parametrize("family", cases)


@functools.cache
def kit_of(family):
    kind = {"jax": JaxKit, "torch": TorchKit}.get(family, TensorFlowKit)
    return kind(family)


def arrays(variables):
    return [np.array(variable.numpy()) for variable in variables]


def assert_close(actual, expected, tolerance=2e-6):
    assert len(actual) == len(expected)
    for ours, theirs in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_on_all_ranks(variables):
    everyone = distopt.allgather_object([array.tobytes() for array in arrays(variables)])
    assert all(own == everyone[0] for own in everyone)


def assert_in_step(actual, expected, tolerance=2e-6):
    assert_same_on_all_ranks(actual)
    assert_close(actual, expected, tolerance)


def noise(*seed, shapes=SHAPES):
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.normal(size=shape), np.float32) for shape in shapes]


def mean(lists, weights=None):
    """Of several lists of gradients, where None counts as zero unless all are None."""
    weights = weights or [1] * len(lists)
    means = []
    for column in zip(*lists, strict=True):
        terms = [w * g for w, g in zip(weights, column, strict=True) if g is not None]
        means.append(np.float32(sum(terms) / sum(weights)) if terms else None)
    return means


def times(gradients, factor):
    return [None if g is None else np.float32(g * factor) for g in gradients]


def data(samples, seed=0):
    return noise(seed, 99, shapes=[(samples, 4), (samples, 2)])


def own(*wholes):
    return [whole[distopt.rank() :: distopt.size()] for whole in wholes]


@contextlib.contextmanager
def collectives_in(kit):
    """Lists the names of the reductions that eager steps make."""
    backend = importlib.import_module(f"distopt.keras.collectives.{BACKENDS[kit.family]}")
    # On torch the optimizer also reduces in place, past the backend. Both ways describe a call.
    is_torch = kit.family == "torch"
    owner, function = (backend.graph_calls, "reduction") if is_torch else (backend, "allreduce")
    names, original = [], getattr(owner, function)

    def spy(first, name, *args, **kwargs):
        names.append(name)
        return original(first, name, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, function, spy)
        yield names


class Kit:
    def __init__(self, family):
        self.family = family
        self.is_keras3 = family in KERAS3
        self.keras = importlib.import_module("keras" if self.is_keras3 else "tf_keras")
        self.layers = self.keras.layers
        self.optimizers = self.keras.optimizers
        if family == "legacy":
            self.optimizers = self.optimizers.legacy
        self.LossScaleOptimizer = self.keras.mixed_precision.LossScaleOptimizer

    def adam(self, **options):
        """With weight decay where the family has it, so that a needless update shows."""
        decay = {} if self.family == "legacy" else {"weight_decay": 0.1}
        return self.optimizers.Adam(**{"learning_rate": 0.05, "epsilon": 0.01, **decay, **options})

    def variables(self, seed=0, shapes=SHAPES, dtype="float32"):
        values = noise(seed, 77, shapes=shapes)
        return [self.variable(value, dtype, f"v{i}") for i, value in enumerate(values)]

    def variable(self, value, dtype, name):
        return self.keras.Variable(value, dtype=dtype, name=name)

    def model(self, seed=0, **options):
        layers = [self.layers.Dense(5, "tanh", **options), self.layers.Dense(2)]
        return self.seeded(self.keras.Sequential([self.keras.Input((4,)), *layers]), seed)

    def seeded(self, model, seed=0):
        shapes = [tuple(weight.shape) for weight in model.weights]
        model.set_weights(times(noise(seed, 55, shapes=shapes), 0.5))
        return model

    def state(self, optimizer):
        return list(optimizer.variables if self.is_keras3 else optimizer.variables())

    def iterations(self, optimizer):
        count = optimizer.iterations
        return int(self.keras.ops.convert_to_numpy(count) if self.is_keras3 else count)

    def tensors(self, gradients):
        convert = self.keras.ops.convert_to_tensor
        return [None if g is None else convert(np.array(g)) for g in gradients]

    def modes(self, *names):
        """Those that differ here: PyTorch is always eager, and JAX compiles graphs with XLA."""
        same = {"torch": {"graph": "eager", "xla": "eager"}, "jax": {"graph": "xla"}}
        return list(dict.fromkeys(same.get(self.family, {}).get(name, name) for name in names))

    def stepper(self, optimizer, variables, mode="eager"):
        """A function that applies gradients. The modes are "eager", "graph" and "xla"."""

        def step(gradients, **options):
            optimizer.apply_gradients(
                zip(self.tensors(gradients), variables, strict=True), **options
            )

        return step

    def scaled_stepper(self, optimizer, variables, mode="eager"):
        """The same, for gradients that are first multiplied by the loss scale."""
        step = self.stepper(optimizer, variables, mode)

        def scaled_step(gradients, **options):
            one = self.tensors([np.float32(1)])[0]
            if self.is_keras3:
                return step(times(gradients, float(optimizer.scale_loss(one))), **options)
            scaled = self.tensors(times(gradients, float(optimizer.get_scaled_loss(one))))
            step(optimizer.get_unscaled_gradients(scaled), **options)

        return scaled_step

    @contextlib.contextmanager
    def policy(self, name):
        self.keras.mixed_precision.set_global_policy(name)
        try:
            yield
        finally:
            self.keras.mixed_precision.set_global_policy("float32")


class TensorFlowKit(Kit):
    def __init__(self, family):
        super().__init__(family)
        self.tf = importlib.import_module("tensorflow")

    def variable(self, value, dtype, name):
        if self.is_keras3:
            return super().variable(value, dtype, name)
        return self.tf.Variable(self.tf.cast(value, dtype), name=name)

    def tensors(self, gradients):
        return [
            self.tf.constant(g) if isinstance(g, np.ndarray | np.generic) else g for g in gradients
        ]

    def stepper(self, optimizer, variables, mode="eager"):
        step = super().stepper(optimizer, variables)
        if mode == "eager":
            return step
        traced = self.tf.function(step, jit_compile=mode == "xla", autograph=False)
        return lambda gradients, **options: traced(
            self.tensors(gradients), **{k: self.tf.constant(v) for k, v in options.items()}
        )


class TorchKit(Kit):
    def stepper(self, optimizer, variables, mode="eager"):
        return importlib.import_module("torch").no_grad()(super().stepper(optimizer, variables))


class JaxKit(Kit):
    def stepper(self, optimizer, variables, mode="eager"):
        if mode == "eager":
            return super().stepper(optimizer, variables)
        if not optimizer.built:
            optimizer.build(variables)
        apply = importlib.import_module("jax").jit(optimizer.stateless_apply)

        def step(gradients, **options):
            groups = (variables, optimizer.variables)
            weights, state = ([variable.value for variable in group] for group in groups)
            results = apply(state, self.tensors(gradients), weights, **options)
            for group, values in zip(groups, results, strict=True):
                for variable, value in zip(group, values, strict=True):
                    variable.assign(value.block_until_ready())

        return step


class Twins:
    """A distributed optimizer, and the plain one that it must equal, each with its variables."""

    def __init__(self, kit, create=None, mode="eager", shapes=SHAPES, **settings):
        import distopt.keras

        create = create or kit.adam
        self.variables, self.expected = kit.variables(shapes=shapes), kit.variables(shapes=shapes)
        self.optimizer = distopt.keras.DistributedOptimizer(create(), **settings)
        self.plain = create()
        stepper = kit.scaled_stepper if "loss_scale" in settings else kit.stepper
        self.step = stepper(self.optimizer, self.variables, mode)
        self.plain_step = kit.stepper(self.plain, self.expected)
        self._kit = kit

    def update(self, *passes):
        """Each pass lists the gradients of every rank."""
        for by_rank in passes:
            self.step(by_rank[distopt.rank()])
        self.plain_step(mean([gradients for by_rank in passes for gradients in by_rank]))

    def check(self):
        assert_in_step(self.variables, self.expected)
        assert self._kit.iterations(self.optimizer) == self._kit.iterations(self.plain)


def by_rank(*seed, shapes=SHAPES):
    return [noise(rank, *seed, shapes=shapes) for rank in range(distopt.size())]
