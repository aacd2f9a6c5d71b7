"""Trains on handwritten digits with a legacy optimizer of tf_keras.

    mpirun -n 2 python examples/digits_keras_legacy.py

The data are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import argparse

import numpy as np
import tf_keras as keras
from sklearn.datasets import load_digits

import distopt.keras as dist

HELD_OUT = 360


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs

    dist.init()
    keras.utils.set_random_seed(dist.rank())
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    own = order[HELD_OUT:][dist.rank() :: dist.size()]
    own = own[: (len(order) - HELD_OUT) // dist.size()]  # every rank needs as many batches

    model = keras.Sequential(
        [
            keras.layers.Rescaling(1 / 16, input_shape=(64,)),
            keras.layers.Dense(128, "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    optimizer = dist.DistributedOptimizer(keras.optimizers.legacy.SGD(0.2, momentum=0.9))
    model.compile(optimizer, "sparse_categorical_crossentropy", ["accuracy"])
    verbose = 2 if dist.rank() == 0 else 0
    model.fit(digits.data[own], digits.target[own], batch_size=32, epochs=epochs, verbose=verbose)

    # All ranks hold the same weights, so one of them can evaluate alone.
    if dist.rank() == 0:
        held_out = order[:HELD_OUT]
        _, accuracy = model.evaluate(digits.data[held_out], digits.target[held_out], verbose=0)
        print(f"Held-out accuracy on {dist.size()} ranks: {accuracy:.1%}")


if __name__ == "__main__":
    main()
