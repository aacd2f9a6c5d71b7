"""Trains a classifier by the steps of Horovod's guide for PyTorch."""

import argparse

import horovod.torch as hvd
import pictures
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def loader_of(count, seed):
    data = TensorDataset(*map(torch.from_numpy, pictures.load(count, seed)))
    sampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank())
    return DataLoader(data, batch_size=16, sampler=sampler)


def train_on(images, labels):
    optimizer.zero_grad()
    for some_images, some_labels in zip(
        images.chunk(args.batches_per_allreduce),
        labels.chunk(args.batches_per_allreduce),
        strict=True,
    ):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.use_mixed_precision):
            loss = nn.functional.cross_entropy(model(some_images), some_labels)
        scaler.scale(loss / args.batches_per_allreduce).backward()
    if args.use_mixed_precision:
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    else:
        optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in ("use-adasum", "fp16-allreduce", "use-mixed-precision", "uneven"):
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--gradient-predivide-factor", type=float, default=1.0)
    parser.add_argument("--batches-per-allreduce", type=int, default=1)
    args = parser.parse_args()

    hvd.init()
    torch.manual_seed(hvd.rank())
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 32), hvd.SyncBatchNorm(32), nn.ReLU(), nn.Linear(32, 10)
    )
    rate = 0.1 * (1 if args.use_adasum else hvd.size())
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        optimizer,
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        backward_passes_per_step=args.batches_per_allreduce,
        op=hvd.Adasum if args.use_adasum else hvd.Average,
        gradient_predivide_factor=args.gradient_predivide_factor,
    )
    scaler = torch.amp.GradScaler("cpu", enabled=args.use_mixed_precision)

    batches = loader_of(256, seed=1)
    for epoch in range(hvd.broadcast(torch.tensor(0), root_rank=0, name="resume").item(), 2):
        batches.sampler.set_epoch(epoch)
        for step, (images, labels) in enumerate(batches):
            if not (args.uneven and step > 4 + hvd.rank()):
                train_on(images, labels)
        if args.uneven:
            hvd.broadcast_parameters(model.state_dict(), root_rank=hvd.join())

    model.eval()
    hits = [(model(images).argmax(1) == labels).float() for images, labels in loader_of(64, seed=2)]
    accuracy = hvd.allreduce(torch.cat(hits).mean(), name="accuracy").item()
    weights = [tensor.numpy() for tensor in model.state_dict().values()]
