"""distopt under Horovod's names."""

from distopt.base.not_offered import stand_in
from distopt.horovod.modules import LAUNCHING

__all__ = ["run"]

run = stand_in("horovod.run", LAUNCHING)
