"""Tells Lightning where the ranks are, and fits its devices to them."""

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.accelerators import Accelerator

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.world import queries
from distopt.world.lifecycle import current_place, is_initialized

_NO_RENDEZVOUS = "Ranks meet through MPI under DistoptStrategy, so there is no main address."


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


def fit_devices(devices: list[torch.device], accelerator: Accelerator | None) -> list[torch.device]:
    """One device for each rank of this host, out of those that the Trainer was given."""
    ranks, is_cpu = queries.local_size(), devices[0].type == "cpu"
    # A scheduler may show each rank only its own GPU.
    sees_one = accelerator is not None and accelerator.auto_device_count() == 1
    if len(devices) == 1 and (is_cpu or sees_one):
        return devices * ranks
    if len(devices) < ranks or (is_cpu and len(devices) > ranks):
        raise ValueError(
            f"The Trainer has devices={len(devices)}, but the number of ranks on this host is "
            f"{ranks}. Leave devices out, and choose the number with `mpirun -n N`."
        )
    if len(devices) > ranks and queries.local_rank() == 0:
        logger.warning(
            "Only %d of this host's %d devices are used. Start one rank for each with mpirun.",
            ranks,
            len(devices),
        )
    return devices[:ranks]
