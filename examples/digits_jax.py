"""Trains on handwritten digits with Flax NNX and Optax, alike on any number of ranks.

    distoptrun -np 2 python examples/digits_jax.py

The data are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import argparse

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import distopt.jax as dist


@nnx.jit
def make_pass(
    model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array, is_last: bool
) -> None:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss_of)(model), weight=len(y), flush=is_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
    args = parser.parse_args()

    dist.init()
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        images.astype("float32") / 16, labels, test_size=0.2, stratify=labels, random_state=0
    )

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Linear(128, 10, rngs=rngs))
    plan = dist.plan_batches(global_batch=64, max_micro_batch=16)
    adamw = optax.adamw(optax.exponential_decay(1e-2, transition_steps=100, decay_rate=0.5))
    wrapped = dist.DistributedOptimizer(adamw, accumulate=plan.passes, clip=dist.ClipNorm(1.0))
    optimizer = nnx.Optimizer(model, wrapped, wrt=nnx.Param)
    sampler = dist.BatchSampler(x, plan)

    @dist.elastic.run
    def train(state: dist.elastic.JaxState) -> None:
        while sampler.epoch < args.epochs:
            for micro_batches in sampler.steps():
                passes = micro_batches or [[]]  # a short last batch may leave this rank nothing
                for rows in passes:
                    make_pass(model, optimizer, x[rows], y[rows], rows is passes[-1])
                state.commit()

    values = {"model": model, "optimizer": optimizer, "sampler": sampler}
    train(dist.elastic.JaxState(**values, checkpoint=args.checkpoint))

    rows = dist.evaluation_split(test_x)
    correct = dist.allreduce((model(test_x[rows]).argmax(1) == test_y[rows]).sum(), op=dist.Sum)
    if dist.rank() == 0:
        print(f"Held-out accuracy on {dist.size()} ranks: {int(correct) / len(test_y):.1%}")


if __name__ == "__main__":
    main()
