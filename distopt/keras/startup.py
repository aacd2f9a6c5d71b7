"""Fits the backend to the cores that a rank has, and prepares Keras."""

import importlib
import sys
from typing import Any

from distopt.keras import hooks
from distopt.traced.jax_threads import fit_jax_to_cores
from distopt.traced.keras_library import backend_of, is_one_of_several, library_in_use


def init(comm: Any = None, process_sets: Any = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks if Keras is imported."""
    library = library_in_use()
    backend = backend_of(library) if library in sys.modules else None
    has_adapter = backend in ("tensorflow", "torch")
    adapter = importlib.import_module(f"distopt.{backend}" if has_adapter else "distopt")
    adapter.init(comm, process_sets)
    if not has_adapter:
        fit_jax_to_cores()
    if is_one_of_several():  # a model may be loaded and trained before any optimizer is wrapped
        hooks.install_where_imported()
