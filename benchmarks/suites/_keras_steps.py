"""The models of the Keras suites, and the step that `fit` repeats."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import distopt.keras as dist
from benchmarks.measure import interleave, then_barrier
from benchmarks.rows import Row

BATCH = 16
SECONDS = 12
WIDTHS = {"wide": 2048, "middling": 512, "deep": 64}
DEPTH = 25  # TensorFlow takes a minute to trace and optimise a step of 100
NO_EXCHANGE = "no exchange"


def create(keras: Any, shape: str, wrap: Callable[[Any], Any] = lambda plain: plain) -> Any:
    """Wide is 4 x (Dense, ReLU). Middling is 8 and deep 25 x (Dense, LayerNormalization)."""
    width, layers = WIDTHS[shape], keras.layers
    if shape == "wide":
        stack = [layers.Dense(width, "relu") for _ in range(4)]
    else:
        depth = DEPTH if shape == "deep" else 8
        pairs = [(layers.Dense(width), layers.LayerNormalization()) for _ in range(depth)]
        stack = list(itertools.chain(*pairs))
    inputs = outputs = keras.Input((width,))
    for layer in stack:
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs)
    model.compile(wrap(keras.optimizers.Adam(1e-4)), "mse")
    return model


def batch_for(shape: str, samples: int = BATCH) -> tuple[Any, Any]:
    x, y = np.random.default_rng(dist.rank()).normal(size=(2, samples, WIDTHS[shape]))
    return x.astype("float32"), y.astype("float32")


def against_no_exchange(
    keras: Any, family: str, step_of: Callable[[Any, str], Callable[[], object]]
) -> Iterator[Row]:
    for shape in ("wide", "deep"):
        steps = {
            "distopt": step_of(create(keras, shape, dist.DistributedOptimizer), shape),
            NO_EXCHANGE: step_of(create(keras, shape), shape),
        }
        steps["a barrier"] = then_barrier(steps[NO_EXCHANGE])
        timings = interleave(steps, SECONDS)
        yield timings.compare(f"{family}, {shape}", NO_EXCHANGE, 0.9)
        yield timings.compare(f"{family}, {shape}", "a barrier")


def dataset_for(shape: str, samples: int = BATCH) -> Any:
    import tensorflow as tf

    # Freeing an iterator waits out the sleep of its autotuner, which grows to a minute.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensors(batch_for(shape, samples)).repeat().with_options(options)


def tensorflow_step(model: Any, shape: str, samples: int = BATCH) -> Callable[[], object]:
    dataset = dataset_for(shape, samples)
    model.fit(dataset, steps_per_epoch=1, shuffle=False, verbose=0)
    batches = iter(dataset)
    return lambda: model.train_function(batches)["loss"].numpy()
