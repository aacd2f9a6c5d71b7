"""Carries tensors through torch.distributed: CUDA tensors by NCCL, and CPU tensors by Gloo.

The ranks first agree on the core, to which the tensors are only described. Each rank's `Channel`
then moves them, in the order in which the agreements were reached.
"""

from distopt.torch.distributed.channel import channel_of, runner_of, uses_torch_distributed
from distopt.torch.distributed.gpus import Producers
from distopt.torch.distributed.transfer import Transfer

__all__ = ["Producers", "Transfer", "channel_of", "runner_of", "uses_torch_distributed"]
