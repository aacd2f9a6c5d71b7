"""The built-in compressors for PyTorch."""

from dataclasses import dataclass

import torch

from distopt.collectives.compression import Compressor, NoCompression
from distopt.torch.tensors import check_tensor


@dataclass(frozen=True)
class Cast:
    dtype: torch.dtype

    @property
    def wire(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def compress(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        is_float = check_tensor(tensor).is_floating_point()
        return tensor.to(self.dtype) if is_float else tensor, tensor.dtype

    def decompress(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(dtype)


class Compression:
    """Sends floating-point tensors in 16 bits, which rounds them. Others are left as they are."""

    none: Compressor = NoCompression
    fp16: Compressor = Cast(torch.float16)
    bf16: Compressor = Cast(torch.bfloat16)
