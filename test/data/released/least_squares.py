"""Fits a line by gradient descent with NumPy alone. Each rank holds a part of the data.

mpirun -n 2 python examples/least_squares.py
"""

import numpy as np

import distopt

SAMPLES = 1001
TRUTH = np.array([3.0, -2.0, 0.5])


def main() -> None:
    distopt.init()
    inputs = np.random.default_rng(0).normal(size=(SAMPLES, len(TRUTH)))
    own = inputs[distopt.rank() :: distopt.size()]
    targets = own @ TRUTH

    weights = np.zeros_like(TRUTH)
    for _ in range(100):
        # Sums, not means, so that a rank with more samples counts for more.
        gradient = distopt.allreduce(own.T @ (own @ weights - targets), op=distopt.Sum)
        weights -= 0.5 * gradient / SAMPLES
    if distopt.rank() == 0:
        print(f"Weights on {distopt.size()} ranks: {weights.round(6).tolist()}")


if __name__ == "__main__":
    main()
