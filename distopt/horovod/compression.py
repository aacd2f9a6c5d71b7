"""`horovod.torch.compression` and `horovod.tensorflow.compression`."""

from distopt.collectives.compression import Compression, Compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

NoneCompressor = Compression.none
FP16Compressor = Compression.fp16
