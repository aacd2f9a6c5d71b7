"""Sphinx's settings for the API reference, which `make docs` builds.

It lists the names in public.txt. One that is missing here, or lacks a docstring, is a warning.
"""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util import logging

import distopt

project = "distopt"
release = distopt.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False

# By name, the rest of its line. What an adapter shares with `distopt` stands once.
PUBLIC = {
    name: rest
    for name, rest in re.findall(
        r"^(distopt[\w.]*)(.*)", Path(__file__).with_name("public.txt").read_text(), re.MULTILINE
    )
    if not rest.startswith(" is ")
}
KERAS_OPTIMIZER = "distopt.keras.DistributedOptimizer"

logger = logging.getLogger(__name__)


def skip(app: Sphinx, kind: str, name: str, member: Any, skipped: bool, options: Any) -> bool:
    """A class also shows those methods of its framework that it overrides and documents."""
    document = app.env.current_document
    if kind == "module":
        return f"{document.autodoc_module}.{name}" not in PUBLIC
    return skipped and f"{document.autodoc_module}.{document.autodoc_class}.{name}" not in PUBLIC


def complete(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    if not any(lines) and kind not in ("attribute", "data"):
        logger.warning("%s has no docstring", name)
    if name == KERAS_OPTIMIZER:
        lines += describe_keras_members(value)


def describe_keras_members(wrap: Any) -> list[str]:
    """Their class is made when an optimizer is wrapped."""
    distopt.init()
    wrapped = type(wrap(importlib.import_module("keras").optimizers.SGD()))
    lines = ["", "The optimizer gains these members."]
    for path, signature in PUBLIC.items():
        owner, _, name = path.rpartition(".")
        if owner == KERAS_OPTIMIZER:
            directive = "method" if signature else "attribute"
            text = inspect.cleandoc(getattr(wrapped, name).__doc__)
            lines += ["", f".. py:{directive}:: DistributedOptimizer.{name}{signature}", ""]
            lines += [f"   {line}" for line in text.splitlines()]
    return [*lines, ""]


def check_all_are_listed(app: Sphinx, environment: Any) -> None:
    for name in sorted(PUBLIC.keys() - environment.domains["py"].objects.keys()):
        logger.warning("%s is public, but not in the reference", name)


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip)
    app.connect("autodoc-process-docstring", complete)
    app.connect("env-check-consistency", check_all_are_listed)
