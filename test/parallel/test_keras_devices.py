"""Every Keras sends its gradients through torch.distributed: on Gloo, and on NCCL given a GPU."""

import importlib
import importlib.util

import numpy as np
import pytest

import distopt.keras as dist
from devices import DEVICES, traffic, use_device
from keras_libraries import assert_same_weights


def on_backend(backend, libraries=("keras",)):
    def decorate(test):
        test = pytest.mark.parametrize("library", libraries)(test)
        is_missing = importlib.util.find_spec(backend) is None
        test = pytest.mark.skipif(is_missing, reason=f"needs {backend}")(DEVICES(test))
        env = {"KERAS_BACKEND": backend}
        return pytest.mark.ranks(2, transports=["torch"], env=env)(test)

    return decorate


def check_fit(library, device):
    use_device(device)
    keras, rank = importlib.import_module(library), dist.rank()
    x = np.random.default_rng(0).standard_normal((15, 5)).astype("f")
    y = np.tanh(x[:, :1] - x[:, 1:2])

    def fit(wrap, x, y, batch_size):
        keras.utils.set_random_seed(0)
        layers = [keras.Input([5]), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(wrap(keras.optimizers.SGD(0.1, 0.9)), "mse", jit_compile=False)
        model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0)
        return model

    with traffic() as sent:  # the last batches differ in size
        model = fit(dist.DistributedOptimizer, x[rank::2], y[rank::2], 4)
    assert sum(name == "sum" and size >= 4 * model.count_params() for name, size in sent) == 4
    dist.shutdown()
    assert_same_weights(model, fit(lambda optimizer: optimizer, x, y, 8))


@on_backend("torch")
def test_fit_on_torch(library, device):
    check_fit(library, device)


@on_backend("tensorflow", ["keras", "tf_keras"])
def test_fit_on_tensorflow(library, device):
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    check_fit(library, device)


@on_backend("jax")
def test_fit_on_jax(library, device):
    import jax

    with jax.default_matmul_precision("highest"):
        check_fit(library, device)


@on_backend("tensorflow")
def test_tensorflows_collectives_keep_their_order_dtypes_and_errors(library, device):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    use_device(device)
    rank = hvd.rank()

    def mixed(values):
        first = hvd.allreduce(values, name="first")
        count = hvd.allreduce(tf.constant(1), op=hvd.Sum, name="by the core")
        group = [tf.cast(values, tf.bfloat16), values[:0], tf.constant(rank)]
        return first, count, *hvd.grouped_allreduce(group, op=hvd.Sum, name="last")

    for run in (mixed, tf.function(mixed)):
        with traffic() as sent:
            results = run(tf.fill([4], 2.0 * rank))
        assert [each.numpy().tolist() for each in results] == [[1] * 4, 2, [2] * 4, [], 1]
        assert [each.dtype for each in results[2:]] == [tf.bfloat16, tf.float32, tf.int32]
        assert [name for name, _ in sent] == ["sum", "alltoall", "allgather", "sum"]
        with pytest.raises(
            tf.errors.FailedPreconditionError, match="disagree in allreduce 'first'"
        ):
            run(tf.ones([rank + 1]))


def test_a_capsule_gets_another_device_number():
    import ctypes

    from distopt import _core

    capsule = np.ones(1).__dlpack__()
    _core.set_dlpack_device(capsule, 3)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )(capsule, b"dltensor")
    assert list((ctypes.c_int32 * 2).from_address(pointer + 8)) == [1, 3]  # the CPU, number 3
