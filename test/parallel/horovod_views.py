"""Horovod's modules, without installing the shim in a process that other tests share."""

import importlib.util

from distopt.horovod.finder import Finder


def view_of(name):
    module = importlib.util.module_from_spec(Finder().find_spec(name))
    Finder().exec_module(module)
    return module
