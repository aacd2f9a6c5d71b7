"""Sphinx's settings for the API reference, which `make docs` builds."""

import importlib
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


def skip(app: Sphinx, kind: str, name: str, member: Any, skipped: bool, options: Any) -> bool:
    """What every adapter shares with `distopt` stands once. No public name lacks a docstring."""
    if kind != "module":
        return skipped
    module = importlib.import_module(app.env.current_document.autodoc_module)
    if module is not distopt and getattr(distopt, name, None) is member:
        return True
    if name in getattr(module, "__all__", ()) and not member.__doc__:
        logging.getLogger(__name__).warning("%s.%s has no docstring", module.__name__, name)
    return skipped


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip)
