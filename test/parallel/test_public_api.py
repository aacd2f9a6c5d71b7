"""The public names and signatures are those in docs/api/public.txt.

A line there may be added, or gain an optional parameter. Any other change breaks users' programs.
"""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import pytest

import distopt

PINNED = Path(__file__).parents[2] / "docs/api/public.txt"
WITH_TORCH = (
    "distopt",
    "distopt.elastic",
    "distopt.horovod",
    "distopt.ray",
    "distopt.torch",
    "distopt.torch.elastic",
    "distopt.torch.huggingface",
    "distopt.torch.lightning",
)
WITH_KERAS = (
    "distopt.jax",
    "distopt.jax.elastic",
    "distopt.keras",
    "distopt.keras.callbacks",
    "distopt.keras.elastic",
    "distopt.keras.layers",
    "distopt.tensorflow",
    "distopt.tensorflow.elastic",
)

# What Keras and Lightning look for, though their base classes do not declare it.
HOOKS = {"model", "sampler", "is_distributed", "num_nodes", "strategy_name"}


class Word(str):
    __repr__ = str.__str__


def shown(default):
    if default is distopt.global_process_set:
        return Word("global_process_set")
    if default is distopt.Compression.none:
        return Word("Compression.none")
    return Word(default.name) if isinstance(default, enum.Enum) else default


def signature_of(function):
    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "distopt"


def members_of(path, kind, plain=None):
    """What distopt adds to a class. What it overrides is the promise of its base."""
    foreign = [plain] if plain else [base for base in kind.__mro__ if not is_ours(base)]
    foreign += [base for base in kind.__mro__[1:] if base in (distopt.Clip, distopt.elastic.State)]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for name in sorted(set(dir(kind)) - {field.name for field in fields} - HOOKS):
        if name.startswith("_") or any(name in dir(base) for base in foreign):
            continue
        member = getattr(kind, name)
        if isinstance(member, enum.Enum):
            yield f"{path}.{name} = {member.value}"
        else:
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"{path}.{name}{signature_of(member) if is_method else ''}"


def describe(path, value):
    if not callable(value):
        yield f"{path} = {int(value)}" if isinstance(value, int) else path
    elif not isinstance(value, type):
        yield path + signature_of(value)
    elif issubclass(value, Exception):
        yield f"{path}, a {value.__base__.__name__}"
    else:
        makers = [
            vars(base).get(name) for base in value.__mro__ for name in ("__new__", "__init__")
        ]
        has_own = not issubclass(value, enum.Enum) and not getattr(value, "_is_protocol", False)
        yield path + (signature_of(value) if has_own and any(makers[:-2]) else "")
        yield from members_of(path, value)


def lines_of(module_name):
    module = importlib.import_module(module_name)
    base = distopt.elastic if module_name.endswith(".elastic") else distopt
    for name in sorted(module.__all__):
        path, value = f"{module_name}.{name}", getattr(module, name)
        if module is not base and name in base.__all__ and value is getattr(base, name):
            yield f"{path} is {base.__name__}.{name}"
            continue
        if name == "TensorFlowKerasState" and value is distopt.keras.elastic.KerasState:
            yield f"{path} is distopt.keras.elastic.KerasState"
            continue
        yield from describe(path, value)
        if path == "distopt.keras.DistributedOptimizer":
            plain = importlib.import_module("keras").optimizers.SGD
            yield from members_of(path, type(value(plain())), plain)


def pinned():
    """The lines of each module, which follow its name."""
    sections = [section.splitlines() for section in PINNED.read_text().split("\n\n")]
    return {title: lines for title, *lines in sections[1:]}


def test_every_pinned_module_is_checked():
    assert set(pinned()) == {*WITH_TORCH, *WITH_KERAS}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("module", WITH_TORCH)
def test_the_names_are_as_pinned(module):
    assert list(lines_of(module)) == pinned()[module]


@pytest.mark.ranks(1, env={"KERAS_BACKEND": "tensorflow"})
@pytest.mark.parametrize("module", WITH_KERAS)
def test_the_names_with_keras_are_as_pinned(module):
    assert list(lines_of(module)) == pinned()[module]


@pytest.mark.ranks(1, env={"KERAS_BACKEND": "tensorflow"})
def test_the_other_ways_to_the_same_names():
    assert importlib.import_module("distopt.tensorflow.keras") is distopt.keras
    for library in ("keras3", "tf_keras"):
        layers = importlib.import_module(f"distopt.keras.layers.{library}")
        lines = [
            line
            for name in layers.__all__
            for line in describe(f"distopt.keras.layers.{name}", getattr(layers, name))
        ]
        assert lines == pinned()["distopt.keras.layers"][:-1]
