"""The lossy methods as their papers give them, for all workers at once, in plain NumPy."""

import numpy as np

SHAPES = [(20, 30), (30,), (4, 5, 24), (2, 3), ()]
MATRICES = {0: (20, 30), 2: (20, 24)}  # those that PowerSGD shrinks, up to a rank of 4
LR, DECAY = 0.125, 0.25
BLOCK = 128


def noise(*seed):
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.normal(size=shape), np.float32) for shape in SHAPES]


def start():
    return noise(77)


def weighed(by_worker, items):
    """Scaled so that their plain mean is the mean over all items."""
    items = np.ones(len(by_worker)) if items is None else np.float64(items)
    shares = items / items.mean()
    return [[share * each for each in own] for share, own in zip(shares, by_worker, strict=True)]


def exact_mean(by_worker):
    return [np.mean(column, 0, np.float64) for column in zip(*by_worker, strict=True)]


def rounded(blocks):
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return np.rint(blocks / np.where(scales > 0, scales, 1)) * scales


class Int8Mean:
    def __init__(self):
        self.residuals = 0

    def __call__(self, by_worker):
        def in_blocks(tensors):
            padded = [np.pad(np.ravel(each), (0, -np.size(each) % BLOCK)) for each in tensors]
            return np.concatenate(padded).reshape(-1, BLOCK)

        values = np.float64(list(map(in_blocks, by_worker))) + self.residuals
        workers, blocks, _ = values.shape
        owners = np.arange(blocks) // -(-blocks // workers)
        is_owner = (owners == np.arange(workers)[:, None])[..., None]
        sent = np.where(is_owner, values, rounded(values))
        shared = rounded(sent.sum(0))
        self.residuals = np.where(is_owner, sent.sum(0) - shared, values - sent)

        means, rest = [], shared.ravel() / workers
        for each in by_worker[0]:
            means.append(rest[: np.size(each)].reshape(np.shape(each)))
            rest = rest[np.size(each) + -np.size(each) % BLOCK :]
        return means


class PowerSgdMean:
    def __init__(self, rank, start):
        self.exact, self.errors = start, dict.fromkeys(MATRICES, 0)
        self.qs = {
            i: np.random.RandomState(i).uniform(-1, 1, (rank, columns)).T
            for i, (_, columns) in MATRICES.items()
        }

    def __call__(self, by_worker):
        means = exact_mean(by_worker)
        self.exact -= 1
        for i, form in MATRICES.items() if self.exact < 0 else ():
            ms = np.float64([own[i].reshape(form) for own in by_worker]) + self.errors[i]
            p = np.linalg.qr((ms @ self.qs[i]).sum(0)).Q
            self.qs[i] = (ms.mT @ p).mean(0)
            self.errors[i] = ms - p @ self.qs[i].T
            means[i] = (p @ self.qs[i].T).reshape(SHAPES[i])
        return means


class Together:
    """SGD on what `mean` makes of the workers' gradients."""

    def __init__(self, mean, clip_norm=np.inf):
        self.mean, self.clip_norm, self.weights = mean, clip_norm, start()

    def step(self, by_worker, items=None):
        means = self.mean(weighed(by_worker, items))
        factor = LR * min(1, self.clip_norm / np.sqrt(sum(np.sum(each**2) for each in means)))
        self.weights = [w - factor * g for w, g in zip(self.weights, means, strict=True)]


class Apart:
    """DiLoCo. Inside is SGD, whose gradients depend on each worker's weights through `DECAY`."""

    def __init__(self, workers, settings, mean=exact_mean, fragments=None):
        self.settings, self.updates = settings, 0
        self.fragments = fragments or [range(len(SHAPES))]
        self.means = [mean if mean is exact_mean else mean() for _ in self.fragments]
        self.weights = [start() for _ in range(workers)]
        self.anchor, self.momentum = start(), [0] * len(SHAPES)
        self.items, self.under_way = np.zeros((len(self.fragments), workers)), {}

    def step(self, by_worker, items=None):
        for weights, own in zip(self.weights, by_worker, strict=True):
            if own is not None:
                weights[:] = [w - LR * (g + DECAY * w) for w, g in zip(weights, own, strict=True)]
        self.items += [own is not None for own in by_worker] if items is None else items
        self.updates += 1
        every = self.settings.every
        for k, fragment in enumerate(self.fragments):
            since = self.updates - (k + 1) * every // len(self.fragments)
            if since >= 0 and since % every == 0:
                changes = [[self.anchor[i] - own[i] for i in fragment] for own in self.weights]
                mean = self.means[k](weighed(changes, self.items[k]))
                self.under_way[self.updates + self.settings.delay] = zip(
                    fragment, mean, strict=True
                )
                self.items[k] = 0
        for i, change in self.under_way.pop(self.updates, ()):
            mu, alpha = self.settings.momentum, 0.5 if self.settings.delay else 0
            self.momentum[i] = mu * self.momentum[i] + change
            self.anchor[i] = self.anchor[i] - self.settings.lr * (change + mu * self.momentum[i])
            for own in self.weights:
                own[i] = alpha * own[i] + (1 - alpha) * self.anchor[i]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-6)


def assert_close_but_for_ties(actual, expected, level=0.02):
    """A value between two levels may go to either, and the next update makes up for that."""
    errors = np.concatenate([np.ravel(a - e) for a, e in zip(actual, expected, strict=True)])
    assert np.mean(np.abs(errors) < 5e-6) > 0.995 and np.abs(errors).max() < level
