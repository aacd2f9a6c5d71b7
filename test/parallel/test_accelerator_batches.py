"""How `Accelerator` divides and weighs batches, on a model that is a line."""

import pytest
import torch
from torch.utils.data import DataLoader

import distopt.torch as dist
from test_huggingface import on_ranks

ROWS = torch.arange(24.0).view(12, 2) / 24


def accelerator_with(steps=1, **loading):
    from accelerate import DataLoaderConfiguration

    from distopt.torch.huggingface import Accelerator

    config = DataLoaderConfiguration(**loading)
    return Accelerator(gradient_accumulation_steps=steps, dataloader_config=config)


def line(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def assert_updated_by(model, batches, seed=0):
    expected, plain = line(seed)
    for rows in batches:
        plain.zero_grad()
        expected(rows).square().mean().backward()
        plain.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def fit_line(accelerator, loader, meanwhile=lambda: None):
    model, optimizer, loader = accelerator.prepare(*line(), loader)
    for rows in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(rows).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        meanwhile()
    return model


@on_ranks(2)
def test_batches_of_any_size_count_by_their_rows():
    accelerator = accelerator_with(even_batches=False)
    batches = [[0], [1, 2, 3, 4], [5, 6, 7], [8], [9, 10]]
    model = fit_line(accelerator, DataLoader(ROWS, batch_sampler=batches[:4]))
    assert_updated_by(model, [ROWS[:5], ROWS[5:9]])
    rest = accelerator.skip_first_batches(accelerator._dataloaders[-1], 1)
    assert rest.has_any_sizes and [len(rows) for rows in rest] == [len(batches[2 + dist.rank()])]
    with pytest.raises(dist.DistoptError, match=r"even_batches=False|rank 1 .* exited"):
        for rows in accelerator.prepare(DataLoader(ROWS, batch_sampler=batches[2:])):
            accelerator.backward(model(rows).sum())


@on_ranks(2)
def test_batches_that_the_dataset_has_made_count_by_their_rows():
    loader = DataLoader(ROWS.split([1, 4, 3, 1, 3]), batch_size=None)
    assert_updated_by(fit_line(accelerator_with(), loader), [ROWS[:5], ROWS[5:9], ROWS[9:]])

    accelerator = accelerator_with(steps=2)
    model, optimizer, loader = accelerator.prepare(*line(), DataLoader(ROWS.split(3), None))
    for rows in loader:
        accelerator.backward(model(rows).square().mean())
    optimizer.step()
    assert_updated_by(model, [ROWS])

    accelerator = accelerator_with()
    model, optimizer, loader = accelerator.prepare(*line(), DataLoader(ROWS[:10].split(3), None))
    for rows in loader:
        for _ in range(2):
            accelerator.backward(model(rows).square().mean() / 2)
        optimizer.step()
        optimizer.zero_grad()
    assert_updated_by(model, [ROWS[:6], ROWS[6:10]])


@on_ranks(2)
def test_a_loader_that_is_left_halfway_does_not_make_a_filler_count():
    accelerator = accelerator_with()
    held_out = accelerator.prepare(DataLoader(ROWS, 1))
    model = fit_line(accelerator, DataLoader(ROWS[:11], 4), lambda: next(iter(held_out)))
    assert_updated_by(model, [ROWS[:8], ROWS[8:11]])

    model = fit_line(accelerator, DataLoader(ROWS[:7], 2), lambda: next(iter(held_out)))
    assert_updated_by(model, [ROWS[:4], ROWS[4:7]])


@on_ranks(2)
def test_ranks_divide_one_order_whatever_their_seeds():
    accelerator = accelerator_with(use_seedable_sampler=True)
    torch.manual_seed(dist.rank())
    sampler = torch.utils.data.SubsetRandomSampler(range(12))
    loader = accelerator.prepare(
        DataLoader(range(12), 2, sampler=sampler, generator=torch.Generator())
    )
    epochs = [dist.allgather(torch.cat(list(loader))).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12)) and epochs[0] != epochs[1]
    loader = DataLoader(ROWS, 2, sampler=torch.randperm(12).tolist())
    if dist.rank() == 0:
        assert len(list(accelerator.prepare(loader))) == 3
    with pytest.raises(dist.MismatchError, match="another order"):
        fit_line(accelerator, loader)


@on_ranks(2)
def test_two_optimizers_each_weigh_a_loss_of_their_own():
    accelerator = accelerator_with(steps=2)
    *nets, loader = accelerator.prepare(*line(0), *line(1), DataLoader(ROWS, 3))
    for rows in loader:
        with accelerator.accumulate(*nets[::2]):
            for model, optimizer in zip(nets[::2], nets[1::2], strict=True):
                accelerator.backward(model(rows).square().mean(), weight=len(rows))
                optimizer.step()
                optimizer.zero_grad()
    for seed, model in enumerate(nets[::2]):
        assert_updated_by(model, [ROWS], seed)
