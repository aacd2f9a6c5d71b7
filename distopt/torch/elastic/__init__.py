"""Elastic training for PyTorch."""

from distopt.elastic import HostsUpdatedInterrupt, ObjectState, State, export_weights, run
from distopt.torch.elastic.sampler import ElasticSampler
from distopt.torch.elastic.state import (
    StateHandler,
    TorchState,
    get_handler_registry,
    set_handler_registry,
)

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateHandler",
    "TorchState",
    "export_weights",
    "get_handler_registry",
    "run",
    "set_handler_registry",
]
