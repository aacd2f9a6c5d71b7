"""Adam, a low-precision copy and a weight average in one pass over memory."""

from distopt.torch.fused.adam_swa import FusedAdamSWA
from distopt.torch.fused.settings import AdamMathType

__all__ = ["AdamMathType", "FusedAdamSWA"]
