"""Tells Lightning where the ranks are, and fits its devices to them."""

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment

from distopt.base.errors import DistoptError
from distopt.world.lifecycle import current_place, is_initialized

_NO_RENDEZVOUS = "Ranks have met before DistoptStrategy starts, so there is no main address."


class Environment(ClusterEnvironment):
    """The launcher has decided the ranks, so Lightning cannot set them."""

    def __init__(self) -> None:
        self.place = current_place()

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        raise DistoptError(_NO_RENDEZVOUS)

    @property
    def main_port(self) -> int:
        raise DistoptError(_NO_RENDEZVOUS)

    @staticmethod
    def detect() -> bool:
        return is_initialized()

    def world_size(self) -> int:
        return self.place.size

    def set_world_size(self, size: int) -> None:
        pass

    def global_rank(self) -> int:
        return self.place.rank

    def set_global_rank(self, rank: int) -> None:
        pass

    def local_rank(self) -> int:
        return self.place.local_rank

    def node_rank(self) -> int:
        return self.place.cross_rank
