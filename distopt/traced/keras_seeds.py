"""Gives each rank dropout and noise of its own, also if the script has seeded all alike.

Seeds follow from the script's seeds and the rank, so a run can be repeated.
NumPy's and Python's generators, with which scripts divide their data, are left alone.
"""

import contextlib
import hashlib
import importlib
import random
import weakref
from collections.abc import Iterator
from typing import Any

from distopt.traced.keras_library import backend_of, library_of
from distopt.world.queries import rank

# What a generator's seed was made, so that one which is set again is noticed.
_given: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_unseeded: weakref.WeakSet[Any] = weakref.WeakSet()  # that their layers made without a seed


def separate(model: Any, may_be_tracing: bool = False) -> None:
    """If `may_be_tracing`, no generator is made: that would have only some ranks trace again."""
    layers = list(model._flatten_layers())
    if library_of(model) == "tf_keras":
        for position, layer in enumerate(layers):
            if generator := getattr(layer, "_random_generator", None):
                _separate_in_tf_keras(generator, position)
    elif rank() > 0:
        _separate_in_keras3(layers, may_be_tracing)


def _separate_in_keras3(layers: list[Any], may_be_tracing: bool) -> None:
    generators = [generator for layer in layers for generator in layer._seed_generators]
    state = importlib.import_module("keras.src.backend.common.global_state")
    made = state.get_global_attribute("global_seed_generator")
    for generator in filter(None, (*generators, made if may_be_tracing else _global_generator())):
        seed, counter = generator.state.numpy().tolist()
        if _given.get(generator) != seed:
            _given[generator] = _own(seed)
            generator.state.assign([_given[generator], counter])


def own_streams(model: Any) -> contextlib.AbstractContextManager[None]:
    """Lends the framework's generator to training. What the script shuffles later stays common."""
    backend = backend_of(library_of(model))
    if backend == "torch":
        return _own_torch_stream(model)
    has_own = backend == "tensorflow" and rank() > 0
    return _own_tensorflow_seed() if has_own else contextlib.nullcontext()


@contextlib.contextmanager
def _own_torch_stream(model: Any) -> Iterator[None]:
    """Keras's fast dropout draws from it, if the layer has no seed. Afterwards that takes one."""
    torch, layers = importlib.import_module("torch"), model._flatten_layers()
    generators = [generator for layer in layers for generator in layer._seed_generators]
    may_draw = any(not x.built for x in layers[1:]) or any(map(_runs_users_code, layers))
    if not (generators or may_draw):
        yield
        return
    for generator in filter(_unseeded.__contains__, generators):
        generator._initial_seed = None
    seed = _own(int(torch.randint(1 << 30, (), device="cpu")))
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield
    finally:
        for generator in (g for layer in model._flatten_layers() for g in layer._seed_generators):
            if generator._initial_seed is None:
                generator._initial_seed = 0
                _unseeded.add(generator)


def _runs_users_code(layer: Any) -> bool:
    kind = type(layer)
    wraps = kind.__name__ in ("TorchModuleWrapper", "Lambda")
    return wraps or not kind.__module__.startswith("keras.")


@contextlib.contextmanager
def _own_tensorflow_seed() -> Iterator[None]:
    context = _tensorflow_context()
    # `set_seed` would also start the sequence of the operations' seeds anew.
    common = context._seed
    context._seed = own = None if common is None else _own(common)
    try:
        yield
    finally:
        if context._seed == own:
            context._seed = common


def _separate_in_tf_keras(generator: Any, position: int) -> None:
    """On rank 0 too, or it alone would use up the common sequence of operations' seeds."""
    if generator in _given:
        return
    if (stateful := getattr(generator, "_generator", None)) is not None:
        stateful.reset_from_seed(_own(stateful.state.numpy().tolist()))
    elif generator._seed is not None:
        generator._seed = _own(generator._seed)
    elif (seed := _tensorflow_context()._seed) is not None:
        generator._seed = _own((seed, position))
    _given[generator] = 0


def _global_generator() -> Any:
    state = random.getstate()  # from which Keras seeds it, if this is its first use
    generator = importlib.import_module("keras.src.random.seed_generator").global_seed_generator()
    random.setstate(state)
    return generator


def _tensorflow_context() -> Any:
    return importlib.import_module("tensorflow.python.eager.context").context()


def _own(seed: object) -> int:
    """Below 2**30, which every backend's seeds can hold."""
    digest = hashlib.blake2b(repr((seed, rank())).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 2
