"""Trains a small convolutional network on handwritten digits.

    mpirun -n 2 python examples/digits.py

The data are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

import distopt.torch as dist


def load_data() -> list[Tensor]:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    return [torch.from_numpy(part) for part in parts]


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch", type=int, default=48, help="samples per step, over all ranks")
    args = parser.parse_args()

    dist.init()
    rank, size = dist.rank(), dist.size()
    train_images, test_images, train_labels, test_labels = load_data()
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    optimizer = dist.DistributedOptimizer(optimizer, model.named_parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    progress = trange(args.epochs, unit="epoch", disable=rank != 0)
    for epoch in progress:
        # Every rank draws the same batches, and takes its own part of each.
        order = torch.randperm(len(train_labels), generator=torch.Generator().manual_seed(epoch))
        epoch_loss = torch.zeros(())
        for batch in order.split(args.batch):
            part = batch[rank::size]
            optimizer.zero_grad()
            logits = model(train_images[part])
            loss = nn.functional.cross_entropy(logits, train_labels[part], reduction="sum")
            # Averaged over the ranks, this is the batch's mean even where the parts are uneven.
            (loss * size / len(batch)).backward()
            optimizer.step()
            epoch_loss += loss.detach()
        schedule.step()
        progress.set_postfix(loss=dist.allreduce(epoch_loss, op=dist.Sum).item() / len(order))

    with torch.no_grad():
        hits = model(test_images[rank::size]).argmax(1) == test_labels[rank::size]
    accuracy = dist.allreduce(hits.sum(), op=dist.Sum).item() / len(test_labels)
    if rank == 0:
        print(f"Held-out accuracy on {size} ranks: {accuracy:.1%}")


if __name__ == "__main__":
    main()
