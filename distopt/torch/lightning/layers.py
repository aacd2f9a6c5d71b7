"""`Trainer(sync_batchnorm=True)`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from distopt.torch.batch_norm import SyncBatchNorm


@contextlib.contextmanager
def synchronized_batch_norms(module: nn.Module) -> Iterator[None]:
    """Afterwards the layers are what they were, so that one rank can use the model alone."""
    classes: dict[nn.Module, Any] = {layer: type(layer) for layer in module.modules()}
    own_sets = {layer: layer.process_set for layer in classes if isinstance(layer, SyncBatchNorm)}
    SyncBatchNorm.convert_sync_batchnorm(module)
    for layer, process_set in own_sets.items():
        layer.process_set = process_set
    try:
        yield
    finally:
        for each, original in classes.items():
            if type(each) is SyncBatchNorm and original is not SyncBatchNorm:
                each.__class__ = original
                del each.process_set
