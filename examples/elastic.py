"""Trains on scikit-learn's digits, and ends with the same weights whichever ranks are lost.

python examples/elastic.py                                      # one undisturbed process
distoptrun -np 3 --min-np 2 python examples/elastic.py --kill   # rank 0 is killed halfway
"""

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import distopt.torch as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kill", action="store_true", help="kill rank 0 in the middle of training")
parser.add_argument("--checkpoint", help="a folder to save to, and to resume from")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

dist.init()
torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
dataset = TensorDataset(images[:1500], labels[:1500])

model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
optimizer = dist.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 0.01), model)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=50, gamma=0.5)
sampler = dist.BatchSampler(dataset, dist.plan_batches(global_batch=96, max_micro_batch=32))
loader = DataLoader(dataset, batch_sampler=sampler)
state = dist.elastic.TorchState(
    model, optimizer, sampler=sampler, scheduler=scheduler, step=0, checkpoint=arguments.checkpoint
)


@dist.elastic.run
def train(state: dist.elastic.TorchState) -> None:
    first_step = state.step
    if dist.rank() == 0:
        print(f"from step {first_step} on, with {dist.size()} ranks")
    while sampler.epoch < arguments.epochs:
        for micro_batches in sampler.steps(loader):
            for inputs, targets in micro_batches:
                optimizer.backward(
                    nn.functional.cross_entropy(model(inputs), targets), len(targets)
                )
            if arguments.kill and (first_step, state.step, dist.rank()) == (0, 70, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            state.step += 1
            state.commit()


train(state)
if dist.rank() == 0:
    with torch.no_grad():
        outputs = model(images[1500:])
    accuracy = (outputs.argmax(1) == labels[1500:]).float().mean()
    loss = nn.functional.cross_entropy(outputs, labels[1500:])
    print(f"accuracy {accuracy:.2%}, loss {loss:.4f}")
