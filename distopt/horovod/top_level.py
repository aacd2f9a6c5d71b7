"""distopt under Horovod's names."""

from distopt.horovod.runner import run

__all__ = ["run"]
