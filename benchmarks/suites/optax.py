"""A compiled step in JAX, with Optax's Adam and 16 samples a rank."""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax._src.lib import _jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from mpi4py import MPI

import distopt.jax as dist
from benchmarks.measure import Contender, interleave, then_barrier
from benchmarks.rows import Row

_BATCH = 16
_SECONDS = 10
_SHAPES = {"wide": (2048, 4), "deep": (64, 25)}  # as in the Keras suites
_PEER = "jax.distributed on Gloo"


def _create(shape: str) -> list[dict[str, Any]]:
    (width, depth), random = _SHAPES[shape], np.random.default_rng(0)
    vectors = ("bias", "scale", "offset") if shape == "deep" else ("bias",)
    return [
        {
            "kernel": random.standard_normal((width, width), "f") / np.float32(width**0.5),
            **{name: np.full(width, name == "scale", "f") for name in vectors},
        }
        for _ in range(depth)
    ]


def _loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in params:
        x = x @ layer["kernel"] + layer["bias"]
        if "scale" in layer:
            x = jax.nn.standardize(x, epsilon=1e-3) * layer["scale"] + layer["offset"]
        else:
            x = jax.nn.relu(x)
    return jnp.mean((x - y) ** 2)


def _step_of(shape: str, optimizer: Any, mesh: Mesh | None = None) -> Callable[[], None]:
    """With a `mesh`, the batch is one array over all ranks, and XLA adds the allreduces."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        loss, gradients = jax.value_and_grad(_loss)(params, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    def place(tree: Any, *axes: str) -> Any:
        if mesh is None:
            return jax.tree.map(jnp.array, tree)
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        make = functools.partial(jax.make_array_from_process_local_data, sharding)
        return jax.tree.map(lambda each: make(np.array(each)), tree)

    params = _create(shape)
    params, state = place((params, optimizer.init(params)))
    batch = np.random.default_rng(dist.rank()).standard_normal((2, _BATCH, _SHAPES[shape][0]), "f")
    x, y = place(tuple(batch), "ranks")

    def step() -> None:
        nonlocal params, state
        params, state, loss = update(params, state, x, y)
        loss.block_until_ready()

    return step


@contextlib.contextmanager
def _mesh_on_loopback() -> Iterator[Mesh]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = MPI.COMM_WORLD.bcast(f"127.0.0.1:{free.getsockname()[1]}")
    MPI.COMM_WORLD.Barrier()
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        *(address, dist.size(), dist.rank()),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # JAX has no setting for it, and Gloo would listen at the address of the host's name.
    on_loopback = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    with mock.patch.object(_jax, "make_gloo_tcp_collectives", on_loopback):
        mesh = Mesh(jax.devices(), ("ranks",))
    yield mesh
    jax.distributed.shutdown()


def run() -> Iterator[Row]:
    dist.init()
    adam = optax.adam(1e-4)
    with _mesh_on_loopback() as mesh:
        for shape in _SHAPES:
            alone, theirs = _step_of(shape, adam), _step_of(shape, adam, mesh)
            steps = {
                "distopt": _step_of(shape, dist.DistributedOptimizer(adam)),
                "no exchange": alone,
                "a barrier": then_barrier(alone),
                f"{_PEER}: pinned": theirs,
                f"{_PEER}: not pinned": Contender(theirs, pinned=False),
            }
            timings = interleave(steps, _SECONDS, fewest_rounds=8)
            yield timings.compare(shape, _PEER, 1.0)
            yield timings.compare(shape, "no exchange", 0.9)
            yield timings.compare(shape, "a barrier")
