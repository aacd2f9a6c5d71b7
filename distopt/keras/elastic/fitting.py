"""`KerasState.fit`: feeds Keras the sampler's micro-batches, and commits between updates."""

import functools
import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from distopt.base.errors import DistoptError
from distopt.collectives.objects import allgather_object
from distopt.keras.fit.callback import Callback, EarlyCallback, Logs
from distopt.keras.objects import leaves
from distopt.traced.keras_library import library_of
from distopt.training.batches.sampler import BatchSampler, Update

Load = Callable[[list[int]], Any]

# What Keras's callbacks learn from one epoch to the next, and forget when `fit` begins.
_MEMORY = ("wait", "best", "best_epoch", "best_weights", "cooldown_counter", "stopped_epoch")
_OF_THE_SAMPLER = ("batch_size", "shuffle", "steps_per_epoch", "initial_epoch", "validation_split")


def rows_of(arrays: tuple[Any, ...], sampler: BatchSampler) -> Load:
    sampler._follow_length()
    length = sampler.state_dict()["length"]
    if odd := [len(each) for each in leaves(arrays) if len(each) != length]:
        raise ValueError(
            f"The sampler is for {length} samples, but an array has {odd[0]}. Give every rank all "
            "of the data, without split()."
        )
    given = arrays[: max(i for i, each in enumerate(arrays) if each is not None) + 1]
    return functools.partial(_rows, given)


def fit(
    state: Any, load: Load, epochs: int, given: Iterable[Any], every: int, options: dict[str, Any]
) -> Any:
    if refused := [name for name in _OF_THE_SAMPLER if name in options]:
        raise TypeError(f"{refused[0]} cannot be given, since the sampler makes the batches.")
    sampler, callbacks, history = state._sampler(), list(given), None
    if state._fit["epochs"] != epochs and epochs not in state._fit["stopped"]:
        state._fit = {**state._fit, "epochs": epochs, "callbacks": {}}
    while sampler.epoch < epochs and epochs not in state._fit["stopped"]:
        first, is_begun = sampler.epoch, sampler.state_dict()["position"] > 0
        if not (updates := sampler._updates_left()):
            sampler.set_epoch(first + 1)
            continue
        if not updates[0].is_even:
            raise DistoptError(
                f"In fit, each of {sampler.plan.world_size} ranks needs a sample in every pass. "
                "Raise the global batch or max_micro_batch, or use state.steps()."
            )
        for callback in callbacks if first or is_begun else ():
            if type(callback).__name__ == "CSVLogger":
                callback.append = True
        # Keras wants all epochs of one length, so the rest of one has a call to itself.
        history = state.model.fit(
            _batches_class(library_of(state.model))(sampler, updates, load),
            initial_epoch=first,
            epochs=first + 1 if is_begun else epochs,
            shuffle=False,
            callbacks=[_Flush(state), *callbacks, _Commits(state, updates, callbacks, every)],
            **options,
        )
        if sampler.epoch < epochs and epochs not in state._fit["stopped"]:
            state.restore()  # a callback has taken this for the end, and may have set the weights
    return history


class _Batches:
    """Of whichever epoch the sampler is in."""

    def __init__(self, sampler: BatchSampler, updates: list[Update], load: Load) -> None:
        super().__init__()
        self._sampler, self._updates, self._load = sampler, updates, load
        self._order: tuple[int, Any] = -1, None

    def __len__(self) -> int:
        return sum(len(update.parts) for update in self._updates)

    def __getitem__(self, position: int) -> Any:
        sampler = self._sampler
        update, turn = divmod(position, sampler.plan.passes)
        if self._order[0] != sampler.epoch:
            self._order = sampler.epoch, sampler._order()
        return self._load(self._order[1][self._updates[update].parts[turn]].tolist())


@functools.cache
def _batches_class(library: str) -> type:
    return type("Batches", (_Batches, importlib.import_module(library).utils.Sequence), {})


class _Flush(EarlyCallback):
    """Makes the update of a short last batch, before anything looks at the epoch's result."""

    _place = 0

    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state = state

    def on_test_begin(self, logs: Logs = None) -> None:
        self._state._flush()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._state._flush()


class _Commits(Callback):
    def __init__(self, state: Any, updates: list[Update], others: list[Any], every: int) -> None:
        super().__init__()
        self._state, self._sampler, self._updates = state, state._sampler(), updates
        self._others, self._every = dict(_named(others)), every
        # The last update is committed with its epoch, whose end a recovery must not skip. Nor may
        # it come first after one, if it is short: some rank could be left without a batch.
        is_short = updates[-1].stop - updates[-2:][0].stop < self._sampler.plan.global_batch
        self._last_to_commit, self._committed = len(updates) - 1 - is_short, 0

    def on_train_begin(self, logs: Logs = None) -> None:
        for name, memory in self._state._fit["callbacks"].items():
            if name in self._others:
                vars(self._others[name]).update(memory)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._committed = 0
        if self._sampler._position:  # a callback may have lowered the rate for it a second time
            self._state._apply(self._state._snapshot)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        done, open_passes = divmod(batch + 1, self._sampler.plan.passes)
        if not open_passes and self._committed + self._every <= done <= self._last_to_commit:
            self._sampler._position = self._updates[done - 1].stop
            self._committed = done
            self._state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        record = self._state._fit
        for name, callback in self._others.items():
            own = vars(callback)
            record["callbacks"][name] = {key: own[key] for key in _MEMORY if key in own}
        if any(allgather_object(bool(self._model.stop_training), "whether fit stops")):
            record["stopped"].append(record["epochs"])
        self._sampler.set_epoch(epoch + 1)
        self._state.commit()


def _named(callbacks: list[Any]) -> Iterator[tuple[str, Any]]:
    """Some ranks may have more of them than others."""
    seen = Counter[str]()
    for callback in callbacks:
        seen[name := type(callback).__name__] += 1
        yield f"{name} {seen[name]}", callback


def _rows(data: Any, indices: list[int]) -> Any:
    if isinstance(data, dict):
        return {key: _rows(each, indices) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return tuple(_rows(each, indices) for each in data)
    return None if data is None else getattr(data, "iloc", data)[indices]
