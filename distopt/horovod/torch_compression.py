"""`horovod.torch.compression`."""

from distopt.collectives.compression import Compressor
from distopt.torch.compression import Compression

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

NoneCompressor = Compression.none
FP16Compressor = Compression.fp16
