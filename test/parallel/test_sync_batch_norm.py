"""`distopt.torch.SyncBatchNorm`, against PyTorch's layer on the whole batch."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import distopt.torch as hvd
from devices import as_on_a_device, on_each_device, use_device

CHANNELS = 3


def batch(counts, *further, seed=0):
    """The whole batch in float64, and this rank's rows."""
    generator = torch.Generator(torch.empty(0).device).manual_seed(seed)
    whole = torch.randn(sum(counts), CHANNELS, *further, generator=generator, dtype=torch.float64)
    first = sum(counts[: hvd.rank()])
    return whole * 2 + 1, slice(first, first + counts[hvd.rank()])


def twins(**settings):
    torch.manual_seed(0)
    plain = nn.BatchNorm1d(CHANNELS, **settings).double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    synced = hvd.SyncBatchNorm(CHANNELS, **settings).double()
    synced.load_state_dict(plain.state_dict())
    return plain, synced


def on_any_shape(layer, whole):
    return layer(whole.flatten(2) if whole.dim() > 2 else whole).view(whole.shape)


@pytest.mark.ranks
def test_uneven_and_empty_batches_give_the_result_of_the_whole_batch():
    size = hvd.size()
    splits = [[3, 1, 4, 2][:size], [5, 0, 1, 0][:size], [0, 0, 0, 4][-size:]]
    variants = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
    for settings in [*variants, {"eps": 0.5, "momentum": 0.7}]:
        for further in [(), (4,), (2, 3), (2, 1, 2, 2)]:
            plain, synced = twins(**settings)
            for seed, counts in enumerate(splits):
                whole, rows = batch(counts, *further, seed=seed)
                upstream, _ = batch(counts, *further, seed=9)
                own = whole[rows].clone().requires_grad_()
                expected, result = on_any_shape(plain, whole.requires_grad_()), synced(own)
                assert_close(result, expected[rows])
                expected.backward(upstream)
                result.backward(upstream[rows])
                assert_close(own.grad, whole.grad[rows])
            assert_close(synced.state_dict(), plain.state_dict())
            for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
                assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)


@pytest.mark.ranks(3)
def test_a_converted_model_trains_as_in_one_process():
    counts = [4, 0, 1]
    torch.manual_seed(0)
    plain = nn.Sequential(
        nn.Conv2d(CHANNELS, 4, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten()
    )
    plain.extend([nn.Linear(16, 2), nn.BatchNorm1d(2)]).double()
    model = copy.deepcopy(plain)
    reference = torch.optim.SGD(plain.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    assert hvd.SyncBatchNorm.convert_sync_batchnorm(model) is model
    for step in range(4):
        whole, rows = batch(counts, 3, 3, seed=step)
        plain(whole).sin().mean().backward()
        output = model(whole[rows]).sin()
        if step % 2:
            optimizer.backward(output.mean(), weight=len(output))
        else:
            (output.sum() * hvd.size() / (2 * len(whole))).backward()
        for each in (reference, optimizer):
            each.step()
            each.zero_grad()
    assert_close(model.state_dict(), plain.state_dict())
    if hvd.rank() == 0:  # alone
        assert_close(copy.deepcopy(model).eval()(whole), plain.eval()(whole))


@pytest.mark.ranks(2)
def test_a_second_derivative_is_that_of_the_whole_batch():
    def curvature(layer, x):
        x = x.clone().requires_grad_()
        [slope] = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    (plain, synced), (whole, rows) = twins(), batch([4, 2], 2)
    assert_close(curvature(synced, whole[rows]), curvature(plain, whole)[rows])


@pytest.mark.ranks(2)
def test_a_large_mean_does_not_spoil_the_variance():
    whole, rows = batch([700, 300], 5)
    for dtype, mean in [(torch.float32, 1e6), (torch.float64, 1e12)]:
        shifted = (whole + mean).to(dtype)
        plain, synced = twins(momentum=1.0)
        expected = plain(shifted.double() - mean)
        assert_close(synced.to(dtype)(shifted[rows]), expected[rows].to(dtype))
        assert_close(synced.running_var, plain.running_var.to(dtype))


@pytest.mark.ranks(2)
def test_sixteen_bit_inputs_keep_their_dtype_and_layout():
    whole, rows = batch([3, 2], 40, 40)
    for dtype in (torch.float16, torch.bfloat16):
        rounded = (whole * 100).to(dtype)  # whose sums and squares overflow float16
        for layer_dtype, autocast in [
            (torch.float32, False),
            (torch.float32, True),
            (dtype, False),
        ]:
            plain, synced = twins()
            plain.load_state_dict(synced.to(layer_dtype).state_dict())
            own = rounded[rows].contiguous(memory_format=torch.channels_last).requires_grad_()
            with torch.autocast(own.device.type, dtype, enabled=autocast):
                result = synced(own)
            wide = rounded.double().requires_grad_()
            expected = on_any_shape(plain, wide)
            assert result.is_contiguous(memory_format=torch.channels_last)
            assert_close(result, expected[rows].to(dtype))
            assert_close(synced.running_var, plain.running_var.to(layer_dtype))
            upstream = whole.cos().to(dtype)
            result.backward(upstream[rows])
            expected.backward(upstream.double())
            assert_close(own.grad, wide.grad[rows].to(dtype))


@pytest.mark.ranks(2)
def test_too_few_values_are_treated_as_pytorch_treats_them():
    plain, synced = twins()
    whole, rows = batch([1, 0])
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        synced(whole[rows])
    assert synced(whole[:0]).shape == plain(whole[:0]).shape
    assert_close(synced.state_dict(), plain.state_dict())


@pytest.mark.ranks(2)
def test_wrong_inputs_and_layers_are_refused():
    layer = hvd.SyncBatchNorm(CHANNELS)
    for shape in [(CHANNELS,), (4, 1)]:
        with pytest.raises(ValueError, match=r"must have the shape \(batch, 3, ...\)"):
            layer(torch.ones(shape))
    with pytest.raises(TypeError, match="floating-point"):
        layer(torch.ones(4, CHANNELS, dtype=torch.int64))
    with pytest.raises(TypeError, match="process_set"):
        hvd.SyncBatchNorm(CHANNELS, process_set=[0])
    for odd in (nn.LazyBatchNorm1d(), type("Fused", (nn.BatchNorm1d,), {})(2)):
        model = nn.Sequential(nn.BatchNorm1d(2), odd)
        with pytest.raises(TypeError, match=f"1 is a {type(odd).__name__}"):
            hvd.SyncBatchNorm.convert_sync_batchnorm(model)
        assert type(model[0]) is nn.BatchNorm1d


def check_one_pass(plain, synced, whole, rows):
    own = whole[rows].clone().requires_grad_()
    synced(own).sin().sum().backward()
    plain(whole.requires_grad_()).sin().sum().backward()
    assert_close(own.grad, whole.grad[rows])
    assert_close(synced.state_dict(), plain.state_dict())


@pytest.mark.ranks(3)
def test_a_rank_in_join_has_no_samples():
    if hvd.rank() != 1:
        check_one_pass(*twins(), *batch([2, 0, 3], 2))
    hvd.join()


@pytest.mark.ranks(3)
def test_a_rank_outside_the_process_set_uses_its_own_batch():
    plain, synced = twins()
    hvd.SyncBatchNorm.convert_sync_batchnorm(synced, hvd.add_process_set([0, 2]))
    counts = [0, 4, 0] if hvd.rank() == 1 else [2, 0, 3]
    check_one_pass(plain, copy.deepcopy(synced), *batch(counts, 2))


@on_each_device(3)
def test_the_fused_kernels_with_uneven_batches_and_a_joined_rank(device):
    with fused_on(device):
        test_uneven_and_empty_batches_give_the_result_of_the_whole_batch()
        test_a_converted_model_trains_as_in_one_process()
        test_a_rank_in_join_has_no_samples()


@on_each_device(2)
def test_the_fused_kernels_with_sixteen_bits_and_a_second_derivative(device):
    with fused_on(device):
        test_sixteen_bit_inputs_keep_their_dtype_and_layout()
        test_a_second_derivative_is_that_of_the_whole_batch()
        test_too_few_values_are_treated_as_pytorch_treats_them()


@contextlib.contextmanager
def fused_on(device):
    use_device(device)
    with as_on_a_device(), torch.device(device):
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_converted", [False, True])
def test_ranks_that_run_different_layers_do_not_pool_their_batches(is_converted):
    kind = nn.BatchNorm1d if is_converted else hvd.SyncBatchNorm
    model = nn.ModuleDict({"left": kind(CHANNELS), "right": kind(CHANNELS)}).double()
    if is_converted:
        hvd.SyncBatchNorm.convert_sync_batchnorm(model)
    hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)
    whole, rows = batch([2, 3])
    with pytest.raises(hvd.MismatchError, match=r"(?s)SyncBatchNorm\(left\).*\(right\)"):
        model["right" if hvd.rank() else "left"](whole[rows])
    assert all(layer.num_batches_tracked == 0 for layer in model.values())
    assert_close(model["left"](whole[rows]), nn.BatchNorm1d(CHANNELS).double()(whole)[rows])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_teacher", [False, True])
def test_torchs_own_layer_is_refused_until_it_is_converted(is_teacher):
    model, weight = nn.Sequential(nn.SyncBatchNorm(CHANNELS)).double(), nn.Parameter(torch.ones(1))
    plain = torch.optim.SGD([weight, *([] if is_teacher else model.parameters())], lr=0.1)
    optimizer = hvd.DistributedOptimizer(plain, attach=[model] * is_teacher)
    whole, rows = batch([2, 3])
    (model(whole[rows]) * weight).sum().backward()
    with pytest.raises(hvd.MismatchError, match="sees only its own rank's batch"):
        optimizer.step()
    assert weight == 1
    hvd.SyncBatchNorm.convert_sync_batchnorm(model)
    assert_close(model[0](whole[rows]), nn.BatchNorm1d(CHANNELS).double()(whole)[rows])
