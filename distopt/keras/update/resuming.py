"""What Keras's files do not hold of an optimizer, as bytes that they can.

The bytes are a series of `.npy` arrays, of which the first names the others: "format", "loss_scale"
(the scale and its streak), and for an open window "rank" (its writer, or -1 if it stands for all
ranks), the window's own, and "window_scale" if its sums carry a loss scale. A lossy method adds its
format as "memory/", and its arrays as "memory/<name>".
An `.npz` would make the HDF5 file around it pass for a zip archive.
"""

import functools
import io
from collections.abc import Callable

import numpy as np

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.collectives.arguments import Adasum, Max, Sum
from distopt.keras.update.state import State
from distopt.training import memory
from distopt.training.active import ActiveRanks, Table
from distopt.training.loss_scale import check_scale
from distopt.world.queries import rank

Arrays = dict[str, Table]

_FORMAT = 1
_ALL_RANKS = -1
_MEMORY = "memory/"
_ONE_RANK = (
    "this checkpoint was written by rank %d alone, %d passes into an update, so its passes stand "
    "for every rank's in that update. To resume exactly, call optimizer.flush() before saving."
)


class Resuming:
    def __init__(self, state: State, on_load: Callable[[], None]) -> None:
        self._on_load, self._ranks = on_load, ActiveRanks(state.ranks.process_set, "the window")
        self._state = state
        self.loads = 0
        self._is_loaded = False  # since the ranks last agreed
        self._pending: Arrays = {}  # until the optimizer is built
        self._own: Arrays | None = None  # what this rank had loaded, if those are another's
        self._shared: int | None = None  # the fingerprint of a window that stands for all ranks

    def has_state(self) -> bool:
        state = self._state
        return bool(
            state.window.length > 1 or state.scaler or state.own_scaler or state.memory.kinds
        )

    def passes(self) -> int:
        """In the open window, which may still wait for the optimizer to be built."""
        return int(self._pending.get("passes", 0)) or self._state.window.passes()

    def is_under_way(self) -> bool:
        return bool(self.passes() or self._state.memory.arrays)

    def dump(self) -> bytes:
        """This never communicates."""
        arrays = {"format": np.array(_FORMAT), **self._arrays()}
        if "passes" in arrays and self._state.window.sums():
            arrays["window_scale"] = np.array(self._state.present_scale())
        with io.BytesIO() as file:
            for array in np.array(list(arrays)), *arrays.values():
                np.save(file, array)
            return file.getvalue()

    def drop(self) -> None:
        """The window's gradients belong to weights that a file has replaced."""
        self.loads, self._is_loaded, self._pending = self.loads + 1, True, {}
        self._state.window.clear()
        self._state.memory.load({})
        self._on_load()

    def load(self, data: bytes) -> None:
        arrays = _parse(data)
        self.loads, self._is_loaded = self.loads + 1, True
        self._state.window.clear(keeps_count=True)
        self._on_load()
        self._take(self._take_memory(arrays))
        if "window_scale" in arrays:
            self._state.follow_scale(float(arrays["window_scale"]))

    def forget_load(self) -> None:
        self._is_loaded, self._pending = False, {}

    def take_pending(self) -> None:
        if self._pending:
            with self._state.framework.outside_graph():
                pending, own = self._pending, self._own
                self._take(pending if own is None else self._with_local_sums(pending, own))

    def share_window(self) -> None:
        """Gives all ranks the mean of their sums. The update stays the same, and any one rank can
        now save it. All ranks call this, eagerly."""
        state, ranks = self._state, self._ranks
        window = state.window
        if window.length == 1 or state.ranks.size() == 1 or state.settings.op is Adasum:
            return
        passes = ranks.gather_objects(window.passes(), "the open window")
        if not state.variables.all or not any(passes.values()):
            return
        arrays = window.export()
        for name in sorted(arrays.keys() - self._local_names() - {"passes"}):
            is_flags = arrays[name].dtype.kind == "i"
            total = ranks.reduce(arrays[name].copy(), Max if is_flags else Sum, name)
            arrays[name] = total if is_flags else np.asarray(total / len(passes), total.dtype)
        window.restore(arrays)
        self._shared = _core.fingerprint(window.export())

    def agree(self) -> None:
        """Lets all ranks go on from a file that only one has loaded. All call this."""
        if self.has_state():
            ranks = self._ranks
            by_rank = ranks.gather_objects(self._is_loaded, "who has loaded")
            if loaders := [each for each, is_loaded in by_rank.items() if is_loaded]:
                source = min(by_rank if self._state.settings.broadcast else loaders)
                own = self._arrays() if ranks.own_rank == source else None
                arrays = ranks.gather_objects(own, "what is loaded")[source]
                if arrays is not None and ranks.own_rank != source:
                    self.take_loaded((True, arrays))
        self._is_loaded = False

    def loaded(self) -> tuple[bool, Arrays]:
        """What follows a broadcast of the weights: the scale, and a window that a file has set."""
        is_loaded, self._is_loaded = self._is_loaded, False
        return is_loaded, self._arrays() if is_loaded else self._scale()

    def take_loaded(self, loaded: tuple[bool, Arrays]) -> None:
        has_window, arrays = loaded
        arrays = self._take_memory(arrays, is_wanted=has_window and not self._is_loaded)
        own = self._arrays() if self._is_loaded else {}
        is_in_step = own.get("passes", 0) == arrays.get("passes", -1)
        # Ranks that have each loaded a file of their own keep their parts of the window.
        if is_in_step and arrays["rank"] != _ALL_RANKS:
            has_window = False
        if has_window:
            self._state.window.clear()
            own = own if is_in_step else {}
            arrays = self._with_local_sums(arrays, own)
        self._take(arrays if has_window else {k: v for k, v in arrays.items() if k == "loss_scale"})
        self._is_loaded, self._own = False, own if self._pending else None

    def _with_local_sums(self, arrays: Arrays, own: Arrays) -> Arrays:
        """Those of `own`, or else of the empty window."""
        if not (local := self._local_names()):
            return arrays
        own = own or self._state.window.export()
        shared = {name: array for name, array in arrays.items() if name not in local}
        return shared | {name: own[name] for name in local & own.keys()}

    def _local_names(self) -> set[str]:
        """The window's arrays for local variables, which no other rank's can stand for."""
        local = (g.position for g in self._state.variables.blank_gradients() if g.is_local)
        return {f"{kind}_{position}" for position in local for kind in ("sum", "rows")}

    def _scale(self) -> Arrays:
        scaler, framework = self._state.scaler, self._state.framework
        if not (scaler and scaler.policy.is_dynamic and framework.holds_value(scaler.scale)):
            return {}
        return {"loss_scale": np.array(scaler.numbers(), np.float64)}

    def _take_memory(self, arrays: Arrays, is_wanted: bool = True) -> Arrays:
        """Returns the other arrays."""
        if is_wanted:
            self._state.memory.load(_memory_in(arrays))
        return {name: array for name, array in arrays.items() if not name.startswith(_MEMORY)}

    def _arrays(self) -> Arrays:
        held = {f"{_MEMORY}{name}": array for name, array in self._state.memory.arrays.items()}
        return self._window() | (held and held | {_MEMORY: np.array(memory.FORMAT)})

    def _window(self) -> Arrays:
        state, window = self._state, self._state.window
        if self._pending or not window.passes():
            return self._scale() | self._pending
        arrays = window.export()
        is_whole = state.ranks.size() == 1 or _core.fingerprint(arrays) == self._shared
        return self._scale() | arrays | {"rank": np.array(_ALL_RANKS if is_whole else rank())}

    def _take(self, arrays: Arrays) -> None:
        state, window, scaler = self._state, self._state.window, self._state.scaler
        arrays = dict(arrays)
        if "loss_scale" in arrays and scaler:
            scale, streak = arrays.pop("loss_scale")
            if scaler.policy.is_dynamic:
                scaler.set(float(scale), int(streak))
        self._pending, self._own = {} if state.variables.all else arrays, None
        if self._pending or "passes" not in arrays or window.length == 1:
            return
        writer = int(arrays["rank"])
        if not window.fits(arrays):
            logger.warning("the saved window does not fit this optimizer, so it starts anew.")
            return
        window.restore(arrays)
        self._shared = _core.fingerprint(window.export()) if writer == _ALL_RANKS else None
        if writer not in (_ALL_RANKS, rank()):
            logger.warning(_ONE_RANK, writer, int(arrays["passes"]))


def _parse(data: bytes) -> Arrays:
    """Nothing is unpickled or compressed, so no array is larger than the data."""
    read = functools.partial(np.lib.format.read_array, io.BytesIO(data), allow_pickle=False)
    try:
        arrays = {str(name): read() for name in read()}
        version = int(arrays.pop("format"))
        if version == _FORMAT and arrays.get("loss_scale", np.ones(2)).shape != (2,):
            raise ValueError("the loss scale is not two numbers")
        if version == _FORMAT and "passes" in arrays:
            int(arrays["rank"]), int(arrays["passes"])
            check_scale("The window's scale", float(arrays.get("window_scale", 1)))
    except (ValueError, KeyError, TypeError, EOFError, MemoryError) as error:
        raise DistoptError(
            f"The saved window and loss scale are damaged ({error!r}). To do without them, load "
            "the file before you wrap the optimizer."
        ) from error
    if version != _FORMAT:
        raise DistoptError(
            f"The window and loss scale were saved in format {version}, and this version reads "
            f"format {_FORMAT}. Upgrade distopt, or load the file before you wrap the optimizer."
        )
    if _MEMORY in arrays:
        memory.check_saved(arrays[_MEMORY].tolist(), _memory_in(arrays))
    return arrays


def _memory_in(arrays: Arrays) -> Arrays:
    names = (name for name in arrays if name.startswith(_MEMORY) and name != _MEMORY)
    return {name.removeprefix(_MEMORY): arrays[name] for name in names}
