"""Reading a value on a GPU makes the host wait. These tensors only pass for a device's."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import distopt.torch as dist
from devices import as_on_a_device
from twins import assert_same_on_all_ranks, overlapped


@pytest.mark.ranks(2)
def test_a_hook_that_edits_through_data_on_a_device():
    twins = overlapped()
    edited = twins.model[3][0].weight

    def edit(_):
        edited.grad.data.neg_()

    twins.model[0][0].bias.register_post_accumulate_grad_hook(edit)
    twins.reference[3][0].weight.register_hook(torch.neg)
    with as_on_a_device():
        twins.train(6)


class CountReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


@pytest.mark.ranks(2, transports=["torch"])
@pytest.mark.parametrize("kind", ["one pass", "two passes", "weighted", "sum"])
def test_a_step_reads_no_value_from_a_device(kind):
    gc.collect()  # a weighted pass looks at earlier tests' optimizers too
    passes = 1 if kind in ("one pass", "sum") else 2
    op = dist.Sum if kind == "sum" else dist.Average
    twins = overlapped(backward_passes_per_step=passes, op=op)
    backward = twins.optimizer.backward if kind == "weighted" else torch.Tensor.backward
    with as_on_a_device():
        for step in range(4):
            with CountReads() as reads:
                (twins.model if step % 2 else twins.optimizer).zero_grad()
                for number in range(passes):
                    backward(twins.loss(twins.model, dist.rank(), number))
                twins.optimizer.step()
            assert step < 2 or reads.count == 0
        assert_same_on_all_ranks(twins.model.parameters())
        if passes == 2:
            twins.optimizer.zero_grad()
            backward(twins.loss(twins.model, dist.rank()))
            for param in twins.model.parameters():
                (param.grad if kind == "weighted" else param.grad.data).mul_(0.5)
            with pytest.raises(dist.DistoptError, match="was changed"):
                twins.optimizer.step()
