"""distopt under Horovod's names."""

from distopt.base.not_offered import placeholder
from distopt.horovod.modules import LAUNCHING

__all__ = ["run"]

run = placeholder("horovod.run", LAUNCHING)
