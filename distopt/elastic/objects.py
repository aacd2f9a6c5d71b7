"""`ObjectState`, from which the frameworks' states derive."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distopt import _core
from distopt.base.checks import check_integer, check_real
from distopt.base.errors import DistoptError, MismatchError
from distopt.base.log import logger
from distopt.collectives.objects import allgather_object
from distopt.elastic import encoding
from distopt.elastic.arrays import kind_of
from distopt.elastic.order import OrderGuard
from distopt.elastic.parts import Part, SamplerPart, part_of, plain_part_of
from distopt.elastic.sharing import share
from distopt.elastic.snapshots import Snapshot
from distopt.elastic.state import State
from distopt.training.batches.sampler import BatchSampler

_NAME = "the elastic state"


class ObjectState(State):
    """Each value is an attribute. All ranks must keep the same in them.

    An object with `state_dict()` and `load_state_dict()` is restored in place, and any other value
    is replaced by its copy. A `BatchSampler` plans anew for each number of ranks.

    >>> state = ObjectState(weights=np.zeros(3), sampler=sampler, step=0, checkpoint="run")

    Args:
        checkpoint: A folder that all hosts share. The state is saved there from time to time, on
            SIGTERM and at the end, and `elastic.run` resumes from it.
        checkpoint_seconds: The least time between two checkpoints.
        keep_checkpoints: How many of the last stay in the folder.
    """

    def __init__(
        self,
        bcast_object: Any = None,
        get_rank: Any = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 300,
        keep_checkpoints: int = 3,
        **values: Any,
    ) -> None:
        super().__init__()
        if taken := [name for name in values if name.startswith("_") or hasattr(type(self), name)]:
            raise ValueError(f"{taken[0]!r} cannot name a value of the state. Choose another name.")
        if not (seconds := check_real("checkpoint_seconds", checkpoint_seconds)) >= 0:
            raise ValueError(f"checkpoint_seconds must be zero or more, not {seconds}.")
        keep = check_integer("keep_checkpoints", keep_checkpoints, 1)
        if checkpoint is not None:
            from distopt.elastic.saver import Saver  # which imports safetensors

            if not os.fspath(checkpoint):
                raise ValueError("checkpoint is empty. Name a folder, or pass None.")
            self._saver = Saver(Path(checkpoint).expanduser().absolute(), seconds, keep)
        vars(self).update(values)
        self._outline: dict[str, str] = {}
        self._snapshot = Snapshot(None, [], [])
        self._order_guard: OrderGuard | None = None
        self.save()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        view = self._view()
        borrowed = self._saver.borrowed() if self._saver else ()
        spares = [None if id(each) in borrowed else each for each in self._snapshot.arrays]
        try:
            self._snapshot = view.copied(spares)
        except Exception:
            # A signal's handler may raise at any moment, and the last commit is half overwritten.
            self._snapshot = view.copied(spares)
            raise

    def restore(self) -> None:
        self._apply(self._snapshot)

    def sync(self) -> None:
        self.save()
        self._snapshot = share(self._snapshot, 0)
        self.restore()

    def _find_part(self, value: Any) -> Part | None:
        return plain_part_of(value)

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _parts(self) -> dict[str, Part]:
        found = ((name, part_of(value, self._find_part)) for name, value in self._values().items())
        return {name: part for name, part in found if part}

    def _leaves(self) -> list[Part]:
        return [leaf for part in self._parts().values() for leaf in part.leaves()]

    def _samplers(self) -> list[BatchSampler]:
        return [leaf.target for leaf in self._leaves() if isinstance(leaf, SamplerPart)]

    def _view(self) -> Snapshot:
        parts = self._parts()
        values = {name: value for name, value in self._values().items() if name not in parts}
        return Snapshot.view({"parts": {n: p.read() for n, p in parts.items()}, "values": values})

    def _apply(self, snapshot: Snapshot) -> None:
        parts, saved = self._parts(), snapshot.tree
        if odd := sorted(parts.keys() ^ saved["parts"].keys()):
            raise DistoptError(
                f"The state has gained or lost the object {odd[0]!r} since it was made. Make all "
                "models, optimizers and schedulers first, and give them to the state."
            )
        for name, part in parts.items():
            part.restore(snapshot, saved["parts"][name])
        for name in self._values().keys() - parts.keys():
            delattr(self, name)
        vars(self).update(snapshot.filled(saved["values"]))

    def _begin(self) -> None:
        self._commit() if self._has_been_shared else self.save()
        if self._saver:
            encoding.encode(self._snapshot.tree)  # fails now, and not at the first checkpoint
        if not self._has_been_shared:
            parts = self._parts()
            self._outline = {
                name + path: text
                for name, value in self._values().items()
                for path, text in (parts[name].outline() if name in parts else _of(value)).items()
            }

    def _settle(self) -> None:
        for leaf in self._leaves():
            leaf.settle()

    def _check(self, commits: bool) -> None:
        for leaf in self._leaves():
            leaf.check(bool(self._order_guard))
        if self._order_guard:
            self._order_guard.check(commits)

    def _merge(self) -> None:
        for leaf in self._leaves():
            leaf.merge()

    def _summary(self) -> int:
        return _core.fingerprint(self._snapshot.tree)

    def _progress(self) -> list[object]:
        return [each for leaf in self._leaves() if (each := leaf.progress()) is not None]

    def _enter_generation(self, is_reset: bool) -> None:
        own = self._has_been_shared, self._commits
        ages, outlines = zip(*allgather_object((own, self._outline), _NAME), strict=True)
        for rank, outline in enumerate(outlines):
            if difference := _difference(outlines[0], outline, "on rank 0", f"on rank {rank}"):
                raise MismatchError(f"{difference} Make the same state on every rank.")
        root, snapshot = ages.index(max(ages)), self._snapshot
        is_held, commits = ages[root]
        if self._saver:
            self._saver.open()
        if self._saver and not is_held and (loaded := self._load()):
            (snapshot, commits), root, is_reset = loaded, 0, True
        self._snapshot, self._commits = share(snapshot, root), commits
        self._has_been_shared = True
        samplers = self._samplers()
        for sampler in samplers:
            sampler._plan_anew()
        for leaf in self._leaves():
            leaf.restart(samplers[0].plan if samplers else None)
        self.restore()
        if is_reset:
            self.on_reset()
        if is_reset and (self._reset_callbacks or type(self).reset is not State.reset):
            self.sync()  # they may have changed it
        self._order_guard = OrderGuard(samplers, self._progress) if samplers else None

    def _load(self) -> tuple[Snapshot, int] | None:
        """Rank 0 reads the checkpoint. The others keep their own snapshot for now."""
        from distopt.elastic import checkpoints, saver

        assert self._saver
        folder, snapshot = self._saver.folder, self._snapshot

        def load() -> int | None:
            nonlocal snapshot
            if (found := checkpoints.read_latest(folder)) is None:
                return None
            if difference := _difference(found.outline, self._outline, "there", "in this script"):
                raise DistoptError(
                    f"The checkpoint {str(found.path)!r} is of another model or script, and "
                    f"nothing was loaded. {difference} Give checkpoint= another folder."
                )
            snapshot = Snapshot.of_bytes(found.tree, found.forms, found.data)
            for path in found.damaged:
                checkpoints.set_aside(path)
            logger.warning("resuming from the checkpoint %r.", str(found.path))
            return found.commit

        commit = saver.on_first_rank(folder, load)
        return None if commit is None else (snapshot, commit)

    def _write_alone(self) -> None:
        if self._saver:
            self._saver.save_alone(self._snapshot, self._commits, self._outline)

    def _write(self, is_awaited: bool = True) -> None:
        if saver := self._saver:
            write = saver.save if is_awaited else saver.start
            write(self._snapshot, self._commits, self._outline)

    def _write_last(self) -> None:
        if self._saver:
            self._saver.save(self._view(), self._commits + 1, self._outline)


def _of(value: Any) -> dict[str, str]:
    kind = kind_of(value)
    return {"": f"an array of shape {tuple(value.shape)}" if kind else "a plain value"}


def _difference(first: dict[str, str], second: dict[str, str], *places: str) -> str | None:
    for path in {**first, **second}:
        if first.get(path) != second.get(path):
            texts = (outline.get(path, "missing") for outline in (first, second))
            both = " but ".join(f"{text} {at}" for text, at in zip(texts, places, strict=True))
            return f"The state's {path!r} is {both}."
    return None
