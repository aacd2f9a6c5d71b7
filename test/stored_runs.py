"""Training that an earlier release begins and saves, and that the tests finish.

With that release installed, `python test/stored_runs.py FOLDER` writes the files, and beside them
the weights with which it ends itself.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

import distopt

X = np.random.default_rng(0).standard_normal((40, 3)).astype("float32")
KERAS_FILES = {"keras3.keras": "keras", "tf_keras.keras": "tf_keras", "tf_keras.h5": "tf_keras"}
IN_A_WINDOW = "keras3_window.keras"
KERAS_FILES[IN_A_WINDOW] = "keras"


def torch_parts():
    import torch

    import distopt.torch as dist

    model, scale = torch.nn.Linear(3, 2), dist.LossScale(4, growth_interval=2)
    plain = torch.optim.Adam(model.parameters(), 0.1)
    optimizer = dist.DistributedOptimizer(plain, model.named_parameters(), loss_scale=scale)
    sampler = dist.BatchSampler(X, dist.plan_batches(8, 8), seed=5)
    return {"model": model, "optimizer": optimizer, "sampler": sampler}


def train_in_torch(parts, updates):
    import torch

    model, optimizer, sampler = parts.values()
    while updates:
        for [rows] in sampler.steps():
            optimizer.zero_grad()
            optimizer.backward((model(torch.tensor(X[rows])) - 1).square().mean(), len(rows))
            optimizer.step()
            if not (updates := updates - 1):
                break
    return [[param.tolist() for param in model.parameters()], optimizer.loss_scale]


def train_in_keras(model, updates):
    for rows in np.split(X, 5)[:updates]:
        model.train_on_batch(rows, np.ones((8, 2), "float32"))
    return [[weight.tolist() for weight in model.get_weights()], model.optimizer.loss_scale]


def main(folder):
    import torch

    import distopt.keras as dist

    distopt.init()
    train_in_torch(parts := torch_parts(), 7)
    torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "torch.pt")
    ends = {"torch.pt": train_in_torch(parts, 5)}
    for name, library in KERAS_FILES.items():
        keras = importlib.import_module(library)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        scale = dist.LossScale(4, growth_interval=2)
        window = {"gradient_accumulation_steps": 2} if name == IN_A_WINDOW else {}
        plain = keras.optimizers.Adam(0.1, **window)
        optimizer = dist.DistributedOptimizer(plain, loss_scale=scale)
        optimizer.register_local_var(model.weights[1])
        model.compile(optimizer, "mean_squared_error")
        train_in_keras(model, 3)
        model.save(str(folder / name))
        ends[name] = train_in_keras(model, 3)
    (folder / "ends.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
