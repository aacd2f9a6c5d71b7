"""A seeded mix of all collectives, sizes, dtypes, process sets and orders, checked against NumPy.

Every rank draws the same plan, and can work out every rank's input. Values are small whole numbers,
so that no result depends on the order of a sum.
"""

import ctypes
import gc
import importlib
import random
import sys

import numpy as np
import psutil

import distopt

DTYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex64".split()  # noqa: SIM905
FOLDS = {"Sum": np.sum, "Average": np.mean, "Min": np.min, "Max": np.max, "Product": np.prod}
KINDS = ("allreduce", "allreduce", "broadcast", "allgather", "reducescatter", "alltoall")
LONG_RUN = 10_000  # a shorter one still makes connections and fills buffers after its first fifth
MOST_GROWTH = 4 << 20  # 50 bytes an operation, in a run of 100,000
M_TRIM_THRESHOLD = -1


class Operation:
    def __init__(self, library, plan, process_set, name):
        self._library, self._set, self._name = library, process_set, name
        self._seed = plan.getrandbits(32)
        self._kind = plan.choice(KINDS)
        self._dtype = np.dtype(plan.choice(DTYPES))
        ops = ["Sum", "Average"] if self._dtype.kind == "c" else list(FOLDS)
        adapts = self._kind == "allreduce" and self._dtype.kind == "f"
        self._op = plan.choice(ops + ["Adasum"] * adapts)
        self._root = plan.choice(process_set.ranks)
        self._in_place = self._kind in ("allreduce", "broadcast") and plan.random() < 0.5
        self._grouped = self._kind not in ("broadcast", "alltoall") and plan.random() < 0.3
        most_rows = plan.choices([8, 500, 20_000, 200_000], [700, 260, 37, 3])[0]
        self._shapes = [
            (plan.randrange(most_rows), *plan.choice([(), (), (3,), (2, 1), (0,)]))
            for _ in range(plan.randint(1, 4) if self._grouped else 1)
        ]

    def __repr__(self):
        return f"Operation({vars(self)})"

    def call(self, suffix=""):
        library, rank = self._library, distopt.rank()
        inputs = [self._input(rank, index) for index in range(len(self._shapes))]
        if library is not distopt:
            inputs = list(map(sys.modules["torch"].from_numpy, inputs))
        options = {"name": self._name, "process_set": self._set}
        if self._kind == "broadcast":
            options["root_rank"] = self._root
        elif self._kind == "alltoall":
            options["splits"] = self._splits(rank)
        elif self._kind != "allgather":
            options["op"] = getattr(library, self._op)
        function = "grouped_" * self._grouped + self._kind + suffix + "_" * self._in_place
        return getattr(library, function)(inputs if self._grouped else inputs[0], **options)

    def check(self, result):
        if self._kind == "alltoall":
            result, counts = result
            own = self._set.rank()
            assert counts.tolist() == [self._splits(rank)[own] for rank in self._set.ranks], self
        results = result if self._grouped else [result]
        assert len(results) == len(self._shapes), self
        for index, actual in enumerate(map(np.asarray, results)):
            expected = self._expected(index).astype(self._dtype)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), self
            if not np.array_equal(actual, expected):
                assert self._dtype.kind in "fc" and self._op in ("Average", "Adasum"), self
                rounding = 2 * np.finfo(self._dtype).eps
                assert np.allclose(actual, expected, rtol=rounding, atol=0), self

    def _splits(self, rank):
        draw = random.Random(self._seed + rank)
        return [draw.randint(0, self._shapes[0][0]) for _ in self._set.ranks]

    def _input(self, rank, index):
        rows, *rest = self._shapes[index]
        if self._kind == "alltoall":
            rows = sum(self._splits(rank))
        elif self._kind == "allgather":
            rows //= rank + 1
        elif self._kind == "allreduce" and self._op == "Adasum":
            rank = 0  # equal vectors combine to themselves
        generator = np.random.default_rng([self._seed, rank, index])
        return generator.integers(0, 4, (rows, *rest), np.uint8).astype(self._dtype)

    def _expected(self, index):
        if self._kind == "broadcast":
            return self._input(self._root, index)
        ranks, own = self._set.ranks, self._set.rank()
        inputs = [self._input(rank, index) for rank in ranks]
        if self._kind == "allgather":
            return np.concatenate(inputs)
        if self._kind == "alltoall":
            ends = [np.cumsum(self._splits(rank)) for rank in ranks]
            return np.concatenate([np.split(*pair)[own] for pair in zip(inputs, ends, strict=True)])
        wide = np.result_type(self._dtype, np.float64)
        whole = FOLDS.get(self._op, np.mean)(np.array(inputs, wide), axis=0)
        return whole if self._kind == "allreduce" else np.array_split(whole, len(ranks))[own]


def _batch(library, plan, own, sets):
    """Blocking in one order, or asynchronous in each rank's own. Returns how many there were."""
    count, blocks = plan.randint(1, 16), plan.random() < 0.4
    chosen = [plan.choice(sets) for _ in range(count)]
    operations = [Operation(library, plan, members, f"n{i}") for i, members in enumerate(chosen)]
    operations = [
        each for each, members in zip(operations, chosen, strict=True) if members.included()
    ]
    if blocks:
        for operation in operations:
            operation.check(operation.call())
        return count
    own.shuffle(operations)
    started = [(operation, operation.call("_async")) for operation in operations]
    own.shuffle(started)
    for operation, handle in started:
        operation.check(library.synchronize(handle))
    return count


def _interlude(library, plan, sets):
    rank, size = distopt.rank(), distopt.size()
    members = plan.choice(sets)
    if members.included():
        library.barrier(members)
        assert library.allgather_object(rank, process_set=members) == members.ranks
        assert library.broadcast_object(rank, members.ranks[-1], None, members) == members.ranks[-1]

    steps = [plan.randrange(3) for _ in range(size)]
    for step in range(steps[rank]):
        assert distopt.allreduce(np.ones(3), op=distopt.Sum)[0] == sum(n > step for n in steps)
    assert steps[library.join()] == max(steps)

    if plan.random() < 0.2:
        library.remove_process_set(sets.pop())
        sets.append(library.add_process_set(plan.sample(range(size), size - 1)))


def _resources():
    distopt.barrier()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    return process.memory_info().rss, process.num_fds(), process.num_threads()


def run(module, operations, seed=0):
    """On 4 ranks. Memory, descriptors and threads must not grow after the first fifth."""
    library = importlib.import_module(module)
    # Otherwise glibc keeps megabytes of freed memory in each thread's arena, out of trim's reach.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 128 << 10)
    plan, own = random.Random(seed), random.Random(f"{seed} {distopt.rank()}")
    sets = [distopt.global_process_set] * 3
    sets += map(library.add_process_set, ([0, 1], [2, 3], [1, 3], [2], [0, 1, 2]))
    done, readings = 0, []
    for goal in (operations // 5, operations):
        while done < goal:
            done += _batch(library, plan, own, sets)
            if plan.random() < 0.05:
                _interlude(library, plan, sets)
        library.remove_process_set(sets.pop())  # the one whose members vary
        readings.append(_resources())
        sets.append(library.add_process_set([0, 1, 2]))
    memory, descriptors, threads = np.diff(readings, axis=0)[0]
    print(f"{memory / 2**20:+.1f} MiB, {descriptors:+} descriptors, {threads:+} threads")
    if operations >= LONG_RUN:
        assert memory < MOST_GROWTH and descriptors <= 0 and threads <= 0
