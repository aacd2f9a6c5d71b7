"""An elastic script with Horovod's names alone. It kills a rank, and waits for the next."""

import os
import signal
import time

import horovod.torch as hvd
import torch
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry
from torch.utils.data import DataLoader, TensorDataset

SAMPLES, EPOCHS, BATCH, RATE = 60, 3, 5, 0.01


class Tally:
    def __init__(self):
        self.counts = torch.zeros(EPOCHS, SAMPLES)


class TallyHandler(StateHandler):
    def save(self):
        self.saved = self.value.counts.clone()

    def restore(self):
        self.value.counts = self.saved.clone()

    def sync(self):
        hvd.broadcast_(self.value.counts, 0)


hvd.init()
set_handler_registry([*get_handler_registry(), (Tally, TallyHandler)])
dataset = TensorDataset(torch.linspace(0, 1, SAMPLES)[:, None], torch.arange(SAMPLES))
sampler = hvd.elastic.ElasticSampler(dataset)
loader = DataLoader(dataset, batch_size=BATCH, sampler=sampler)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), RATE * hvd.size(), momentum=0.5)
optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


@hvd.elastic.run
def train(state):
    for state.epoch in range(state.epoch, EPOCHS):  # noqa: B020
        while state.epoch == 2 and hvd.size() < 3:
            time.sleep(0.05)
            state.check_host_updates()
        for number, (inputs, indices) in enumerate(loader):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            if (state.epoch, number, hvd.rank(), hvd.size()) == (0, 2, 0, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
            state.tally.counts[state.epoch, hvd.allgather(indices)] += 1
            sampler.record_batch(number, BATCH)
            state.commit()
        sampler.set_epoch(state.epoch + 1)


def on_reset():
    print(f"reset to {hvd.size()} ranks")
    for group in optimizer.param_groups:
        group["lr"] = RATE * hvd.size()


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, tally=Tally(), epoch=0)
state.register_reset_callbacks([on_reset])
train(state)
assert optimizer.param_groups[0]["lr"] == RATE * 3
if (state.tally.counts == 1).all():
    print("every sample was seen in every epoch")
