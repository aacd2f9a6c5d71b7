"""The collectives under Keras on JAX and PyTorch. TensorFlow's are in test_tensorflow_graphs.py."""

from unittest import mock

import numpy as np
import pytest

import distopt

JAX, TORCH = {"KERAS_BACKEND": "jax"}, {"KERAS_BACKEND": "torch"}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.ranks(3, env=JAX)
def test_jax_sends_every_dtype_in_one_group(compiled):
    import jax

    from distopt.keras.collectives import jax as backend

    dtypes = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32)]
    dtypes += ["float16", "bfloat16", "float32", "complex64"]
    values = np.arange(6).reshape(3, 2)
    own = [jax.numpy.asarray(values + distopt.rank(), dtype) for dtype in dtypes]

    def exchange(own):
        sums = backend.allreduce([x.T for x in own], "a", distopt.Sum, 2.0, 3.0)
        return sums, backend.broadcast([*own, own[0] > 3, own[0][:0]], 2, "b")

    sums, copies = (jax.jit(exchange) if compiled else exchange)(own)
    for tensor, total, copy in zip(own, sums, copies, strict=False):
        assert total.dtype == copy.dtype == tensor.dtype
        assert total.tolist() == (18 * (values.T + 1)).tolist()
        assert copy.tolist() == (values + 2).tolist() and tensor[0, 0] == distopt.rank()
    assert np.array_equal(copies[-2], values > 1) and copies[-1].shape == (0, 2)


@pytest.mark.parametrize("has_other_effect", [False, True])
@pytest.mark.ranks(2, env=JAX)
def test_jax_keeps_program_order_through_branches_and_loops(has_other_effect):
    import jax

    from distopt.keras.collectives import jax as backend

    def total(x):
        return backend.allreduce([x], "one name", distopt.Sum)[0]

    places = [
        total,
        lambda x: jax.lax.cond(x[0, 0] >= 0, total, lambda x: x, x),
        jax.jit(total),
        lambda x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, total(x)), (0, x))[1],
    ] * 2

    @jax.jit
    def step(ones):
        slow = ones @ ones @ ones / 200**2
        inputs = [(slow if i % 2 == distopt.rank() else ones) * i for i in range(len(places))]
        if has_other_effect:
            jax.debug.callback(lambda: None)
        return [place(x)[0, 0] for place, x in zip(places, inputs, strict=True)]

    ones = np.ones((200, 200), "f")
    # A program that takes a token is launched from Python, which is slow.
    signature = step.lower(ones).as_text().partition("@main")[2].splitlines()[0]
    assert ("stablehlo.token" in signature) == has_other_effect
    for _ in range(10):
        np.testing.assert_allclose(step(ones), 2 * np.arange(len(places)), 1e-6)


@pytest.mark.ranks(2, env=JAX)
def test_jax_runs_unused_and_constant_collectives():
    import jax

    from distopt.keras.collectives import jax as backend

    def unused(value):
        backend.allreduce([np.float32(value)], "unused", distopt.Average)

    step = jax.jit(lambda flag: (unused(5), jax.lax.cond(flag, lambda: unused(7), lambda: None)))
    for _ in range(2):
        if distopt.rank() == 0:
            step(True)
            jax.effects_barrier()
        else:
            assert [distopt.allreduce(np.float32(1), name="unused") for _ in range(2)] == [3, 4]


@pytest.mark.ranks(2, env=JAX)
def test_jax_errors_keep_their_text_and_a_program_outlives_its_world():
    import jax

    from distopt.keras.collectives import jax as backend

    def total(x):
        jax.lax.cond(x[0] < 0, lambda: backend.fail("No good."), lambda: None)
        return backend.allreduce([x], "g", distopt.Sum, labels=["kernel"])[0]

    step, ones = jax.jit(total), np.ones(3, "f")
    rank, members = distopt.rank(), list(range(distopt.size()))
    for run, error in (total, distopt.MismatchError), (step, jax.errors.JaxRuntimeError):
        with pytest.raises(error, match=r"shape of 'kernel': \(1,\) on rank 0"):
            run(ones[: rank + 1]).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="No good"):
        step(-ones).block_until_ready()
    assert step(ones)[0] == total(ones)[0] == 2
    distopt.shutdown()
    distopt.init(members)
    assert step(ones)[0] == 2

    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        assert not backend.can_compile()
        with pytest.raises(distopt.DistoptError, match="jit_compile=False"):
            step(np.ones(4, "f"))


@pytest.mark.ranks(2, env=TORCH)
def test_torch_returns_new_tensors_and_names_a_mismatch():
    import torch

    from distopt.keras.collectives import torch as backend

    rank = distopt.rank()
    own = [torch.full((2, 3), rank + 1.0, requires_grad=True).T, torch.tensor(rank)]
    mean, count = backend.allreduce(own, "a", distopt.Sum, postscale=2)
    assert mean.tolist() == [[6, 6]] * 3 and count == 2 and own[0][0, 0] == rank + 1
    assert backend.broadcast(own, 1, "b")[1] == 1
    with pytest.raises(distopt.MismatchError, match="pass 0 on rank 0; pass 1 on rank 1"):
        backend.allreduce(own, "a", distopt.Sum, context=f"pass {rank}")
