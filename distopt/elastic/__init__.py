"""Training that goes on when ranks are lost or added, and that resumes from its own checkpoints."""

from distopt.elastic.export import export_weights
from distopt.elastic.objects import ObjectState
from distopt.elastic.running import HostsUpdatedInterrupt, run
from distopt.elastic.state import State

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "export_weights", "run"]
