"""Trains on two ranks with each library that is named, and compares with one process.

Keras 3 takes its backend from KERAS_BACKEND.
"""

import importlib
import sys

import numpy as np

import distopt

X = np.random.default_rng(0).standard_normal((32, 5)).astype(np.float32)
Y = np.tanh(X[:, :1] - X[:, 1:2])
START = [np.linspace(-1, 1, 5, dtype=np.float32).reshape(5, 1), np.zeros(1, np.float32)]
BATCH = 8


def data(is_alone):
    """The rows of this process, and its batch size."""
    first, step = (0, 1) if is_alone else (distopt.rank(), distopt.size())
    return X[first::step], Y[first::step], BATCH // step


def with_keras(library, is_alone):
    import distopt.keras as dist

    keras = importlib.import_module(library)
    model = keras.Sequential([keras.Input([5]), keras.layers.Dense(1)])
    model.set_weights(START)
    optimizer = keras.optimizers.Adam(0.1, global_clipnorm=0.5)
    model.compile(optimizer if is_alone else dist.DistributedOptimizer(optimizer), "mse")
    x, y, batch_size = data(is_alone)
    history = model.fit(x, y, batch_size, epochs=2, shuffle=False, verbose=0).history
    assert np.isfinite(history["loss"]).all()
    return model.get_weights()


def linear():
    import torch

    model = torch.nn.Linear(5, 1)
    model.load_state_dict({"weight": torch.tensor(START[0].T), "bias": torch.tensor(START[1])})
    return model


def loader(x, y, batch_size):
    import torch

    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    return torch.utils.data.DataLoader(dataset, batch_size)


def with_torch(library, is_alone):
    import torch

    import distopt.torch as dist

    model = linear()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    if library == "ddp" and not is_alone:
        torch.distributed.init_process_group("distopt")
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif not is_alone:
        optimizer = dist.DistributedOptimizer(optimizer, model, shard=library == "sharded")
    for x, y in loader(*data(is_alone)):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    return [param.detach().numpy() for param in model.parameters()]


def with_lightning(_, is_alone):
    import lightning
    import torch

    from distopt.torch.lightning import DistoptStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = linear()

        def training_step(self, batch):
            loss = torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        strategy="auto" if is_alone else DistoptStrategy(),
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module(), loader(*data(is_alone)))
    results = [*module.parameters(), trainer.callback_metrics["loss_epoch"]]
    return [result.detach().numpy() for result in results]


def with_optax(_, is_alone):
    import jax
    import optax

    import distopt.jax as dist

    optimizer = optax.adam(0.1) if is_alone else dist.DistributedOptimizer(optax.adam(0.1))

    @jax.jit
    def step(params, state, x, y):
        gradients = jax.grad(lambda params: ((x @ params[0] + params[1] - y) ** 2).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    (x, y, size), params, state = data(is_alone), START, optimizer.init(START)
    for first in range(0, len(x), size):
        params, state = step(params, state, x[first : first + size], y[first : first + size])
    return params


TRAINERS = {
    "optax": with_optax,
    "keras": with_keras,
    "tf_keras": with_keras,
    "torch": with_torch,
    "sharded": with_torch,
    "ddp": with_torch,
    "lightning": with_lightning,
}

if __name__ == "__main__":
    references = {library: TRAINERS[library](library, is_alone=True) for library in sys.argv[1:]}
    distopt.init()
    for library, reference in references.items():
        results = TRAINERS[library](library, is_alone=False)
        for own, expected in zip(results, reference, strict=True):
            np.testing.assert_allclose(own, expected, rtol=1e-5, atol=1e-6)
        print(f"{library} equals one process on {distopt.size()} ranks")
