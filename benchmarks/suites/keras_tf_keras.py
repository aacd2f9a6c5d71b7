"""A step of fit in tf_keras, with Adam and 16 samples a rank."""

import socket
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
import tf_keras
from mpi4py import MPI

import distopt.keras as dist
from benchmarks.measure import Contender, interleave, then_barrier
from benchmarks.rows import Row
from benchmarks.suites._keras_steps import (
    NO_EXCHANGE,
    SECONDS,
    WIDTHS,
    create,
    dataset_for,
    tensorflow_step,
)

# The strategy's collectives need a second thread between operations.
ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_NUM_INTEROP_THREADS": "2"}

STRATEGY = "MultiWorkerMirroredStrategy"
WIDTHS["wide"] = 1024  # at 2048, the strategy's steps alone take a minute


def strategy_on_loopback() -> Any:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        workers = MPI.COMM_WORLD.allgather(f"127.0.0.1:{probe.getsockname()[1]}")
    cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": workers}), "", "worker", dist.rank(), rpc_layer="grpc"
    )
    return tf.distribute.MultiWorkerMirroredStrategy(cluster)


def strategy_step(strategy: Any, shape: str) -> Callable[[], object]:
    with strategy.scope():
        model = create(tf_keras, shape)
        step = model.make_train_function()
    batches = iter(strategy.distribute_datasets_from_function(lambda _: dataset_for(shape)))
    return lambda: step(batches)["loss"].numpy()


def run() -> Iterator[Row]:
    dist.init()
    strategy = strategy_on_loopback()
    for shape in ("wide", "deep"):
        mirrored = strategy_step(strategy, shape)
        plain = tensorflow_step(create(tf_keras, shape), shape)
        steps = {
            "distopt": tensorflow_step(create(tf_keras, shape, dist.DistributedOptimizer), shape),
            NO_EXCHANGE: plain,
            f"{STRATEGY}: pinned": mirrored,
            f"{STRATEGY}: unpinned": Contender(mirrored, pinned=False),
        }
        steps["a barrier"] = then_barrier(plain)
        timings = interleave(steps, SECONDS)
        yield timings.compare(f"tf_keras, {shape}", NO_EXCHANGE, 0.9)
        yield timings.compare(f"tf_keras, {shape}", "a barrier")
        yield timings.compare(f"tf_keras, {shape}", STRATEGY, 1.3)
