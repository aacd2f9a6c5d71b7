"""What preprocessing layers learn from data, and keep outside their weights."""

import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from distopt import _core
from distopt.base.errors import MismatchError
from distopt.keras.models import has_local_variables
from distopt.keras.values import to_array
from distopt.training.active import ActiveRanks

Learned = list[tuple[str, str, int]]  # a layer's name, what it has learned, and its fingerprint

_CONSTANTS = {
    "bin_boundaries": "bin boundaries",
    "idf_weights_const": "vocabulary's weights",
    "input_mean": "mean",
    "input_variance": "variance",
}


# A vocabulary often works in the data's pipeline, where the model does not show it.
_lookups: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_order = itertools.count()


def note_lookup(lookup: Any) -> None:
    _lookups[next(_order)] = lookup


def check(model: Any, ranks: ActiveRanks) -> None:
    """They cannot simply travel, since a vocabulary's size decides the shapes of later layers."""
    layers = list(model._flatten_layers())

    def outside() -> Learned:
        inside = set(map(id, layers))
        return _learned_by([each for each in _lookups.values() if id(each) not in inside])

    def gather(learned: Callable[[], Learned]) -> dict[int, Learned]:
        # Each rank's own embedding may go with a vocabulary of its own.
        own = None if has_local_variables(model) else learned()
        by_rank = ranks.gather_objects(own, "what preprocessing has learned")
        return {} if None in by_rank.values() else {r: each or [] for r, each in by_rank.items()}

    if error := _difference(gather(lambda: _learned_by(layers))):
        raise error
    if _difference(gather(outside)):
        gc.collect()  # which leaves those that are still in use
        by_rank = gather(outside)
        # Some ranks may have made one more, to give the others its vocabulary.
        if len(set(map(len, by_rank.values()))) == 1 and (error := _difference(by_rank)):
            raise MismatchError(f"{error} If it has no part in training this model, delete it.")


def _learned_by(layers: list[Any]) -> Learned:
    found = []
    for layer in layers:
        values = {
            words: to_array(value).tolist()
            for name, words in _CONSTANTS.items()
            if (value := vars(layer).get(name)) is not None
        }
        if hasattr(layer, "get_vocabulary") and hasattr(layer, "adapt"):
            values = {"vocabulary": list(map(str, layer.get_vocabulary())), **values}
        found += [(layer.name, words, _core.fingerprint(repr(v))) for words, v in values.items()]
    return found


def _difference(by_rank: dict[int, Learned]) -> MismatchError | None:
    for rank, learned in by_rank.items():
        first = min(by_rank)
        for one, other in itertools.zip_longest(by_rank[first], learned, fillvalue=("", "", 0)):
            if one[1:] != other[1:]:
                name, words, _ = max(one, other)
                return MismatchError(
                    f"Rank {first} and rank {rank} differ in the {words} of the layer {name!r}, so "
                    "the same input would mean something else on each. Nothing was trained. Adapt "
                    "the layer to the whole data on every rank, before you split it, or give all "
                    "the same values, as by set_vocabulary(broadcast_object(get_vocabulary()))."
                )
    return None
