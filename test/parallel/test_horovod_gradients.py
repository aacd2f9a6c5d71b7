"""Horovod's gradients of collectives, beside distopt's own in the same process."""

import numpy as np
import pytest

import distopt
from horovod_views import view_of
from tensorflow_modes import ENV, modes, runner

ROWS = 6


def weights_of(position, rows):
    """A rank's loss is the sum of its result times these."""
    return np.arange(1.0, rows + 1) + 10 * position


def cases(hvd, where):
    """Each collective, with its gradient under Horovod's names and under distopt's."""
    size, position, on = where.size(), where.rank(), {"process_set": where}

    def by_rank(rows):
        return np.stack([weights_of(each, rows) for each in range(size)])

    gathered = by_rank(ROWS * size)[:, ROWS * position : ROWS * (position + 1)]
    at_root = by_rank(ROWS) * (position == size - 1)
    shares = by_rank(ROWS // size).reshape(-1)
    return [
        (lambda x: hvd.allreduce(x, **on), by_rank(ROWS).mean(0), by_rank(ROWS).mean(0)),
        (lambda x: hvd.broadcast(x, where.ranks[-1], **on), at_root.mean(0), at_root.sum(0)),
        (lambda x: hvd.allgather(tensor=x, **on), gathered.mean(0), gathered.sum(0)),
        (lambda x: hvd.grouped_allgather([-x, x], **on)[1], gathered.mean(0), gathered.sum(0)),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum, **on), shares * size, shares),
        (lambda x: hvd.reducescatter(x, **on), shares, shares / size),
        (
            lambda x: hvd.grouped_reducescatter([-x, x], op=hvd.Sum, prescale_factor=2, **on)[1],
            shares * size * 2,
            shares * 2,
        ),
        (lambda x: hvd.grouped_reducescatter((x,), **on)[0], shares, shares / size),
    ]


def compare(framework, gradient_of, count=None):
    pair = distopt.add_process_set([0, 2])
    hvd, own = view_of(f"horovod.{framework}"), getattr(distopt, framework)
    for where in filter(distopt.ProcessSet.included, (distopt.global_process_set, pair)):
        for collective, expected, _ in cases(hvd, where)[:count]:
            np.testing.assert_allclose(gradient_of(collective, where.rank()), expected, rtol=1e-14)
        for collective, _, expected in cases(own, where)[:count]:
            np.testing.assert_allclose(gradient_of(collective, where.rank()), expected, rtol=1e-14)


@pytest.mark.ranks(3)
def test_in_torch():
    import torch

    import distopt.torch  # noqa: F401

    def gradient_of(collective, position):
        x = torch.ones(ROWS, dtype=torch.double, requires_grad=True)
        result = collective(x)
        result.mul_(torch.tensor(weights_of(position, len(result)))).sum().backward()
        return x.grad

    compare("torch", gradient_of)


@modes("eager", "graph", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_in_tensorflow(mode):
    import tensorflow as tf

    import distopt.tensorflow  # noqa: F401

    x = tf.Variable(np.ones(ROWS))

    def gradient_of(collective, position):
        @runner(mode)
        def run():
            with tf.GradientTape() as tape:
                result = collective(x)
                weights = tf.range(1, tf.size(result) + 1, dtype=tf.float64) + 10 * position
                loss = tf.reduce_sum(result * weights)
            return tape.gradient(loss, x)

        return run()

    compare("tensorflow", gradient_of, 2 if mode == "xla" else None)  # which compiles no others


def summed(hvd):
    return [
        hvd.allgather,
        lambda x: hvd.broadcast(x, hvd.size() - 1),
        lambda x: hvd.reducescatter(x, op=hvd.Sum),
        hvd.reducescatter,
    ]


@pytest.mark.ranks(2)
def test_of_a_loss_that_sums_the_result_inside_a_compiled_function():
    import torch

    hvd, found = view_of("horovod.torch"), []
    for collective in summed(hvd):
        x = torch.ones(2, requires_grad=True)
        torch.compile(lambda x, run: run(x * 1).sum(), backend="aot_eager")(
            x, collective
        ).backward()
        found.append(x.grad.tolist())
    assert found == [[each] * 2 for each in (1, hvd.rank(), 2, 1)]


@pytest.mark.ranks(2, env=ENV)
def test_of_a_loss_that_sums_the_result_by_a_tape_around_the_graph():
    import tensorflow as tf

    hvd, x, found = view_of("horovod.tensorflow"), tf.Variable([1.0, 1.0]), []
    for collective in summed(hvd):
        with tf.GradientTape() as tape:
            result = tf.function(collective)(x)
        found.append(tape.gradient(result, x).numpy().tolist())
    assert found == [[each] * 2 for each in (1, hvd.rank(), 2, 1)]
    assert hvd.grouped_allgather([[hvd.rank()], x])[0].numpy().tolist() == [0, 1]


@pytest.mark.ranks(3)
def test_only_the_way_through_the_collective_is_scaled():
    import torch

    hvd, x = view_of("horovod.torch"), torch.tensor([2.0], requires_grad=True)
    counts, gathered = hvd.grouped_allgather([torch.tensor([7]), x])
    loss = gathered.square().sum() + 5 * x.sum()
    inner, gradient = torch.autograd.grad(loss, [gathered, x], create_graph=True)
    assert (counts.tolist(), inner.tolist(), gradient.item()) == ([7] * 3, [4] * 3, 4 + 5)
    # Each rank's square has a third in that mean, and the second pass is averaged as well.
    assert torch.autograd.grad(gradient, x)[0].item() == pytest.approx(2 / 3)
    with pytest.raises(TypeError, match="sparse"):
        hvd.allgather(torch.ones(1).to_sparse().requires_grad_())
    with pytest.raises(ValueError, match="never added"):
        hvd.allgather(x, process_set=hvd.ProcessSet([0]))
