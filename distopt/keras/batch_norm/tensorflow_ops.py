"""TensorFlow's forms of the functions of `keras.ops` that batch normalisation needs."""

from types import SimpleNamespace

import tensorflow as tf

_NAMED_ALIKE = (
    "cast convert_to_tensor expand_dims logical_and maximum ones_like reshape shape squeeze stack "
    "stop_gradient where zeros_like"
)

OPS = SimpleNamespace(
    **{name: getattr(tf, name) for name in _NAMED_ALIKE.split()},
    sum=tf.reduce_sum,
    rsqrt=tf.math.rsqrt,
    dtype=lambda tensor: tensor.dtype.name,
)
