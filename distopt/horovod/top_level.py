"""distopt under Horovod's names."""

from distopt.horovod.modules import LAUNCHING
from distopt.not_offered import stand_in

__all__ = ["run"]

run = stand_in("horovod.run", LAUNCHING)
