"""What Keras's layers and optimizers add to a replica, for an optimizer and for a tape alike."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from distopt.traced import keras_observer
from distopt.traced.checks import Check, Item, Probe, Variable
from distopt.traced.keras_library import variables_of
from distopt.traced.keras_variables import (
    LOCAL,
    TRAINED_BY,
    batch_state_of,
    dtype_of,
    is_layer,
    is_marked_local,
    is_numeric,
    is_variable,
    own_weights,
    weights_of_layers,
)
from distopt.traced.naming import label_of, members_of
from distopt.training.active import ActiveRanks
from distopt.training.replica import SMALL_MODEL_BYTES
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

_AROUND = "model"  # begins the keys of what is not trained here

_unstarted: weakref.WeakKeyDictionary[Group, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Contents(NamedTuple):
    items: list[Item]
    statistics: list[Variable]  # of batch normalizations, which each update averages
    adapted: list[Variable]  # among the items; their layers compute with copies of them


class Listing(NamedTuple):
    items: list[Item]
    statistics: list[Variable]
    hashed: list[Variable]  # all of a small model's items, and else none


class Models:
    """The models and other things around the variables that an optimizer or a tape trains."""

    def __init__(
        self,
        process_set: ProcessSet,
        inner: Callable[[Variable], Any],
        is_local: Callable[[Variable], bool],
    ) -> None:
        """`inner` gives the framework's own variable, where Keras wraps one."""
        self.attached: list[Any] = []
        self.observed: list[tuple[Hashable, Any]] = []
        self._process_set, self._inner, self._is_local = process_set, inner, is_local

    def has_model(self) -> bool:
        return any(map(is_layer, self.attached))

    def claim(self, trained: Sequence[Variable], is_synced: bool) -> list[Item]:
        """Tells the other optimizers and tapes who trains these. Returns those that none of them
        keeps local."""
        members, items = members_of(self._process_set), []
        for position, variable in enumerate(trained):
            is_local = self._is_local(variable) or self.is_kept_local(variable)
            vars(self._inner(variable))[TRAINED_BY] = LOCAL if is_local else members
            if self._is_shared(variable):
                label = f"the weight {label_of(variable)!r}"
                items.append(Item(("weight", position), label, variable, is_synced))
        return items

    def is_kept_local(self, variable: Variable) -> bool:
        return is_marked_local(self._inner(variable))

    def probe(
        self,
        check: Check,
        plain: dict[str, Any],
        scalars: list[Item],
        listing: Listing,
        list_again: Callable[[], Listing] | None,
    ) -> Probe:
        """A graph has only the `listing` that it was traced with."""

        def items() -> list[Item]:
            listed = self.comparable((list_again() if list_again else listing).items)
            known = {id(item.variable) for item in scalars}
            return scalars + [item for item in listed if id(item.variable) not in known]

        return Probe(check, plain, [item.variable for item in scalars] + listing.hashed, items)

    def observe(self, since: int, trained: Sequence[Variable], step_began: int = 0) -> None:
        """Takes the models that hold any of `trained`, and then the others of the same step."""
        places = {id(self._inner(variable)): i for i, variable in enumerate(trained)}
        found, counts, is_training = [], Counter[Hashable](), False
        for model, takes_part in keras_observer.models_since(since, max(since, step_began)):
            weights = weights_of_layers(model)
            held = [places[key] for w in weights if (key := id(self._inner(w))) in places]
            # Names would not do: Keras numbers them by all the layers that a rank has made.
            kind = (type(model).__name__, min(held, default=None), len(weights))
            is_training |= bool(held)
            if held or (weights and takes_part):
                counts[kind] += 1
                found.append((kind, counts[kind], model))
        # A rank that has run one more of a kind could not tell which of them the others have.
        keyed = [((*kind, number, counts[kind]), model) for kind, number, model in found]
        self.observed = sorted(keyed, key=lambda each: repr(each[0])) if is_training else []

    def agree(self, ranks: ActiveRanks) -> None:
        """Keeps the observed models that every rank has. A rank in `join()` has none."""
        lists = ranks.gather_objects({key for key, _ in self.observed}, "the models in use")
        is_whole = len(lists) == self._process_set.size()
        common = set.intersection(*lists.values()) if is_whole else set()
        self.observed = [each for each in self.observed if each[0] in common]

    def contents(
        self,
        trained: Sequence[Variable],
        also: Sequence[Any],
        is_synced: bool,
        with_observed: bool = True,
    ) -> Contents:
        """All but `trained`. What is attached, or in `also`, has been broadcast if `is_synced`."""
        contents, seen = Contents([], [], []), {id(self._inner(v)) for v in trained}
        given = [(i, thing, is_synced) for i, thing in enumerate([*self.attached, *also])]
        observed = [(key, model, False) for key, model in self.observed if with_observed]
        for name, thing, synced in given + observed:
            for i, (variable, layer) in enumerate(self._variables_of(thing)):
                if id(self._inner(variable)) in seen or not self._is_shared(variable):
                    continue
                seen.add(id(self._inner(variable)))
                if _is_statistic(variable, layer):
                    if all(map(self._is_ours, own_weights(layer, "trainable"))):
                        contents.statistics.append(variable)
                    continue
                label = f"the {'weight' if layer else 'variable'} {label_of(variable)!r}"
                is_frozen = not (variable.trainable and getattr(layer, "trainable", True))
                key = (_AROUND, name, i)
                contents.items.append(Item(key, label, variable, synced, is_frozen=is_frozen))
                if hasattr(layer, "adapt_mean"):
                    contents.adapted.append(variable)
        return contents

    def comparable(self, items: Sequence[Item]) -> list[Item]:
        """Without what another optimizer has claimed since these were listed, or yet may."""
        may_claim = bool(unstarted())

        def is_comparable(item: Item) -> bool:
            is_open = may_claim and not self._is_settled(item)
            return self._is_ours(item.variable) and not is_open

        return [item for item in items if item.key[0] != _AROUND or is_comparable(item)]

    def settled(self, items: Sequence[Item]) -> list[Variable]:
        """Those that may be overwritten with another rank's values."""
        return [i.variable for i in items if i.key[0] != _AROUND or self._is_settled(i)]

    def _is_settled(self, item: Item) -> bool:
        """Whether it cannot turn out to be another optimizer's local variable."""
        return item.is_synced or item.is_frozen or TRAINED_BY in vars(self._inner(item.variable))

    def names(self, also: Sequence[Any]) -> list[str]:
        things = [*self.attached, *also, *(model for _, model in self.observed)]
        return [label_of(v) for thing in things for v, _ in self._variables_of(thing)]

    def _variables_of(self, thing: Any) -> Iterator[tuple[Variable, Any]]:
        """Each with its layer. Metrics and seeds are no weights, and are meant to differ."""
        if not is_layer(thing):
            yield from ((v, None) for v in ([thing] if is_variable(thing) else variables_of(thing)))
            return
        layers = list(thing._flatten_layers())
        local = [layer for layer in layers if is_marked_local(layer)]
        skipped = {id(part) for layer in local for part in layer._flatten_layers()}
        for layer in layers:
            if id(layer) not in skipped:
                own = set(map(id, batch_state_of(layer)))
                yield from ((w, layer) for w in own_weights(layer) if id(w) not in own)

    def _is_shared(self, variable: Variable) -> bool:
        return is_numeric(variable) and not self._is_local(variable) and self._is_ours(variable)

    def _is_ours(self, variable: Variable) -> bool:
        mark = vars(self._inner(variable)).get(TRAINED_BY)
        return mark is None or mark == members_of(self._process_set)


def unstarted() -> weakref.WeakSet[Any]:
    """The present job's optimizers that have yet to give all ranks the same weights."""
    return _unstarted.setdefault(group_of(global_process_set), weakref.WeakSet())


def listing(weights: list[Item], state: list[Item], statistics: list[Variable]) -> Listing:
    """The optimizer's `state` does not count towards the model's size."""
    variables = [item.variable for item in weights]
    bits = sum(math.prod(v.shape) * _bits_of(dtype_of(v)) for v in variables)
    hashed = variables + [item.variable for item in state] if bits <= 8 * SMALL_MODEL_BYTES else []
    return Listing(weights + state, statistics, hashed)


def _is_statistic(variable: Variable, layer: Any) -> bool:
    return (
        hasattr(layer, "moving_mean")
        and layer.trainable
        and not variable.trainable
        and "float" in dtype_of(variable)
        and any(variable is each for each in own_weights(layer, "non_trainable"))
    )


def _bits_of(dtype: str) -> int:
    return next((bits for bits in (128, 64, 32, 16) if dtype.endswith(str(bits))), 8)
