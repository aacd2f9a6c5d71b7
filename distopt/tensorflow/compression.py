"""The built-in compressors for TensorFlow."""

from dataclasses import dataclass

import tensorflow as tf

from distopt.collectives.compression import Compressor, NoCompression


@dataclass(frozen=True)
class Cast:
    dtype: tf.DType

    @property
    def wire(self) -> str:
        return str(self.dtype.name)

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
        return tf.cast(tensor, self.dtype) if tensor.dtype.is_floating else tensor, tensor.dtype

    def decompress(self, tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tensor, dtype)


class Compression:
    """Sends floating-point tensors in 16 bits, which rounds them. Others are left as they are."""

    none: Compressor = NoCompression
    fp16: Compressor = Cast(tf.float16)
    bf16: Compressor = Cast(tf.bfloat16)
