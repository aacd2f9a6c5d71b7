"""`split`, which gives each rank its share of the data."""

import contextlib
import functools
import importlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from distopt.base.errors import DistoptError, MismatchError
from distopt.keras import samples
from distopt.keras.objects import leaves
from distopt.keras.samples import stages_of
from distopt.traced.graph_calls import ranks_together
from distopt.traced.keras_library import is_one_of_several, library_of
from distopt.training.active import ActiveRanks
from distopt.world import lifecycle
from distopt.world.process_sets import ProcessSet, global_process_set

_PATIENCE_SECONDS = 5.0


def split(data: Any, *, process_set: ProcessSet = global_process_set) -> Any:
    """This rank's share of data that is the same on every rank: every `size()`-th element.

    Nothing is dropped or repeated, so shares may differ by one element, which `fit` allows for.
    Ranks compare a sample of their arrays, and the seeds of their datasets.

    >>> model.fit(*split((x, y)), validation_data=split(validation))

    Args:
        data: Arrays, tensors or data frames, also in tuples, lists and dicts; a `tf.data.Dataset`;
            a `PyDataset` or `Sequence`; a map-style dataset of PyTorch; or an iterator. Where the
            elements are batches, whole batches are dealt out.
        process_set: The ranks that share it. Any other rank gets all of it.
    """
    if (seat := lifecycle.seat()) and seat.commit < 0:
        raise DistoptError(
            "The shares of an elastic job change with its ranks. Call split() in the function that "
            "elastic.run decorates."
        )
    size = ranks_together(process_set)
    index = process_set.rank() if size > 1 else 0
    tf, torch_data = sys.modules.get("tensorflow"), sys.modules.get("torch.utils.data")
    if tf and isinstance(data, tf.data.Dataset):
        needs_order = size > 1 and _follows_options(data)
        is_shuffled = size > 1 and _check_order(data, process_set)
        share = data.shard(size, index)
        if size > 1 and data.options().deterministic is False:
            (options := tf.data.Options()).deterministic = True
            share = share.with_options(options)
        if needs_order:
            share._distopt_needs_order = True
        return samples.counting_passes(share) if is_shuffled else share
    if library_of(data) and hasattr(data, "on_epoch_end"):
        return _share_of(data, index, size)
    is_torch = torch_data and isinstance(data, torch_data.Dataset) and hasattr(data, "__len__")
    if torch_data and is_torch and not isinstance(data, torch_data.IterableDataset):
        return torch_data.Subset(data, range(index, len(data), size))
    if isinstance(data, Iterator):
        return (element for element in itertools.islice(data, index, None, size))
    lengths: list[int] = []
    share = _split_arrays(data, slice(index, None, size), lengths)
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The arrays have different lengths, {lengths}, so they are not parts of the same "
            "samples. Split each set of samples by itself."
        )
    if size > 1 and is_one_of_several():
        own = samples.fingerprint(data)
        met = ActiveRanks(process_set, "split of arrays").try_gather_objects(own, _PATIENCE_SECONDS)
        if met and any(other != own for other in met.values()):
            raise MismatchError(
                "The ranks pass different arrays to split(), so shares would overlap. Shuffle and "
                "divide the data by one seed on all ranks, as with random_state=0."
            )
    return share


def check_options(data: Any) -> None:
    """A dataset's last options hold for all of its stages, also for those before a split."""
    needs_order = any(hasattr(stage, "_distopt_needs_order") for stage in stages_of(data))
    if needs_order and data.options().deterministic is False:
        raise ValueError(
            "An option sets deterministic=False, also for the parallel stages before split(), so "
            "the ranks' orders differ and shares would overlap. Split the dataset before them."
        )


def _split_arrays(data: Any, rows: slice, lengths: list[int]) -> Any:
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {key: _split_arrays(value, rows, lengths) for key, value in data.items()}
    # As in Keras, a list of arrays is several inputs, and a list of anything else is samples.
    is_list = isinstance(data, list)
    if isinstance(data, tuple) or (is_list and any(map(_has_rows, leaves(data[:1])))):
        parts = [_split_arrays(part, rows, lengths) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    if not (is_list or _has_rows(data)):
        raise TypeError(
            "data must be arrays, a tf.data.Dataset, a PyDataset, a PyTorch dataset with a length, "
            f"or an iterator, not {type(data).__name__}. For a DataLoader, split its dataset."
        )
    lengths.append(len(data) if is_list else data.shape[0])
    return getattr(data, "iloc", data)[rows]


def _has_rows(data: Any) -> bool:
    return len(getattr(data, "shape", ())) > 0 and hasattr(data, "__getitem__")


def _check_order(dataset: Any, process_set: ProcessSet) -> bool:
    """Shares of different orders would overlap. Returns whether the order changes in each pass."""
    seeds: list[tuple[int | None, ...]] = []
    reshuffles = False
    for stage in stages_of(dataset):
        if hasattr(stage, "_seed2"):
            seeds.append((int(stage._seed), int(stage._seed2)))
            reshuffles |= bool(getattr(stage, "_reshuffle_each_iteration", False))
        for each in stage._functions():  # of flat_map and interleave
            shuffles = [op for op in each.function.graph.get_operations() if "Shuffle" in op.type]
            seeds += [_seeds_of(op) for op in shuffles if "Dataset" in op.type]
    remedy = "Split the dataset before you shuffle it, or give all ranks the same seed= there."
    if (0, 0) in seeds:
        raise ValueError(
            f"The dataset is shuffled without a seed, so shares would overlap. {remedy}"
        )
    met = (
        ActiveRanks(process_set, "split").try_gather_objects(seeds, _PATIENCE_SECONDS)
        if seeds
        else None
    )
    if met and any(others != seeds for others in met.values()):
        raise MismatchError(
            f"The ranks shuffle the dataset by different seeds, so shares would overlap. {remedy}"
        )
    return reshuffles


def _follows_options(dataset: Any) -> bool:
    """Whether the order is up to its options. Refuses one whose order is always arbitrary."""
    flags = set().union(*map(_flags_of, stages_of(dataset)))
    if "false" in flags:
        raise ValueError(
            "A stage of the dataset has deterministic=False, so the ranks' orders differ and "
            "shares would overlap. Split the dataset before that stage."
        )
    return "default" in flags


def _flags_of(stage: Any) -> set[str]:
    """Its `deterministic`, perhaps with those of the stages before it."""
    if type(stage).__name__ != "_ParallelInterleaveDataset":
        return {getattr(stage, "_deterministic", "")}
    tf = sys.modules["tensorflow"]  # that one keeps its flag in its operation alone
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    graph = stage._as_serialized_graph(external_state_policy=policy).numpy()
    nodes = tf.compat.v1.GraphDef.FromString(graph).node
    return {node.attr["deterministic"].s.decode() for node in nodes}


def _seeds_of(shuffle: Any) -> tuple[int | None, ...]:
    values = map(sys.modules["tensorflow"].get_static_value, shuffle.inputs[2:4])
    return tuple(None if value is None else int(value) for value in values)


class _Share:
    """Every `size`-th batch of a `PyDataset` or a `Sequence`."""

    def __init__(self, whole: Any, index: int, size: int) -> None:
        self._whole, self._index, self._size = whole, index, size
        self._seeds = itertools.count()
        self._open_epochs: int | None = None  # tf_keras does not tell of their beginning
        options = ("workers", "use_multiprocessing", "max_queue_size")
        super().__init__(**{n: getattr(whole, n) for n in options if f"_{n}" in vars(whole)})

    @property
    def num_batches(self) -> int | None:
        whole = (
            self._whole.num_batches
            if hasattr(type(self._whole), "num_batches")
            else len(self._whole)
        )
        return None if whole is None else len(range(self._index, whole, self._size))

    def __len__(self) -> int:
        if (batches := self.num_batches) is None:
            raise TypeError("An endless dataset has no length.")
        return batches

    def __bool__(self) -> bool:
        return self.num_batches != 0

    def __getitem__(self, position: int) -> Any:
        if (batches := self.num_batches) is not None:
            position = range(batches)[position]
        self._open_epochs = None if self._open_epochs is None else 1
        return self._whole[self._index + position * self._size]

    def on_epoch_begin(self) -> None:
        self._open_epochs = 1
        self._alike(getattr(self._whole, "on_epoch_begin", lambda: None))

    def on_epoch_end(self) -> None:
        """Keras calls it twice after a short last execution, which only some ranks may have."""
        if self._open_epochs != 0:
            self._alike(self._whole.on_epoch_end)
        self._open_epochs = self._open_epochs and 0

    def _alike(self, hook: Callable[[], object]) -> None:
        """Datasets shuffle here, by generators from which the ranks have drawn unequal amounts."""
        numpys, pythons, seed = np.random.get_state(), random.getstate(), next(self._seeds)
        np.random.seed(seed)
        random.seed(seed)
        torch = sys.modules.get("torch")
        try:
            with torch.random.fork_rng([]) if torch else contextlib.nullcontext():
                if torch:
                    torch.default_generator.manual_seed(seed)
                hook()
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)

    def __reduce__(self) -> tuple[Any, ...]:
        """For workers that are spawned, since the class has no name to import."""
        return _share_of, (self._whole, self._index, self._size)


def _share_of(whole: Any, index: int, size: int) -> Any:
    return _share_class(library_of(whole))(whole, index, size)


@functools.cache
def _share_class(library: str) -> type:
    return type("Share", (_Share, importlib.import_module(library).utils.Sequence), {})
