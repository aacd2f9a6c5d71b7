"""Batch normalisation by the statistics of all ranks' batches."""

from distopt.torch.batch_norm.layer import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
