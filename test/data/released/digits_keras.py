"""Trains on handwritten digits with Keras 3, on any of its backends.

    KERAS_BACKEND=jax mpirun -n 2 python examples/digits_keras.py

The data are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import argparse

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import distopt.keras as dist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--accumulate", type=int, default=2, help="passes per update")
    parser.add_argument("--save", help="a .keras file for the trained model")
    args = parser.parse_args()

    dist.init()
    rank, size = dist.rank(), dist.size()
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        images.astype("float32") / 16, labels, test_size=0.2, stratify=labels, random_state=0
    )

    # The ranks start from different weights, and fit() gives all of them those of rank 0.
    keras.utils.set_random_seed(rank)
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    rate = keras.optimizers.schedules.ExponentialDecay(1e-2, decay_steps=100, decay_rate=0.5)
    optimizer = dist.DistributedOptimizer(
        keras.optimizers.AdamW(rate), accumulate=args.accumulate, clip=dist.ClipNorm(1.0)
    )
    model.compile(optimizer, "sparse_categorical_crossentropy")
    own = slice(rank, len(x) // size * size, size)  # every rank needs as many batches
    model.fit(x[own], y[own], batch_size=16, epochs=args.epochs, verbose=2 if rank == 0 else 0)
    optimizer.flush()

    hits = model.predict(test_x[rank::size], verbose=0).argmax(1) == test_y[rank::size]
    accuracy = dist.allreduce(hits.sum(), op=dist.Sum) / len(test_y)
    if rank == 0:
        print(f"Held-out accuracy on {size} ranks: {accuracy:.1%}")
        if args.save:
            model.save(args.save)


if __name__ == "__main__":
    main()
