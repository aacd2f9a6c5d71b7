"""What preprocessing layers learn from data, and keep outside their weights."""

from typing import Any

from distopt import _core
from distopt.errors import MismatchError
from distopt.keras.values import to_array

Learned = list[tuple[str, str, int]]  # a layer's name, what it has learned, and its fingerprint

_CONSTANTS = {
    "bin_boundaries": "bin boundaries",
    "idf_weights_const": "vocabulary's weights",
    "input_mean": "mean",
    "input_variance": "variance",
}


def learned_by(model: Any) -> Learned:
    found = []
    for layer in model._flatten_layers():
        values = {
            words: to_array(value).tolist()
            for name, words in _CONSTANTS.items()
            if (value := vars(layer).get(name)) is not None
        }
        if hasattr(layer, "get_vocabulary") and hasattr(layer, "adapt"):
            values = {"vocabulary": list(map(str, layer.get_vocabulary())), **values}
        found += [(layer.name, words, _core.fingerprint(repr(v))) for words, v in values.items()]
    return found


def check(by_rank: dict[int, Learned]) -> None:
    """They cannot simply travel, since a vocabulary's size decides the shapes of later layers."""
    first = min(by_rank)
    for rank, learned in by_rank.items():
        own, wanted = ([entry[1:] for entry in each] for each in (learned, by_rank[first]))
        if own != wanted:
            longer = max(learned, by_rank[first], key=len)
            name, words, _ = next(
                e for i, e in enumerate(longer) if own[i : i + 1] != wanted[i : i + 1]
            )
            raise MismatchError(
                f"Rank {first} and rank {rank} differ in the {words} of the layer {name!r}, so the "
                "same input would mean something else on each. Nothing was trained. Adapt the "
                "layer to the whole data on every rank, before you split it, or give every rank "
                "the same values, as with set_vocabulary(broadcast_object(layer.get_vocabulary()))."
            )
