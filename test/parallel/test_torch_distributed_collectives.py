"""Collectives through torch.distributed: on Gloo, and on NCCL where there are GPUs."""

import contextlib
import dataclasses
import itertools
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from mpi4py import MPI

import distopt
import distopt.torch as dist
from collective_cases import (
    LAYOUTS,
    Torch,
    assert_reduced,
    assert_same,
    draw,
    draw_shape,
    laid_out,
    ops_for,
    pick,
)
from devices import on_each_device, on_gloo, restart, traffic, use_device
from distopt import Adasum, Max, Min, MismatchError, Sum, _core
from distopt.base.kinds import ALLREDUCE
from distopt.torch.distributed import Transfer, channel, connecting, gpus, scatter
from distopt.world.lifecycle import current_world


def tensor_of(array, device, layout="contiguous"):
    return Torch().wrap(laid_out(array, layout)).to(device)


def values_of(tensor):
    return Torch().values(tensor.cpu())


def call(form, *args, **kwargs):
    result = getattr(dist, form)(*args, **kwargs)
    return dist.synchronize(result) if "async" in form else result


@on_each_device(3)
def test_reductions_of_any_dtype_op_shape_and_layout(device):
    use_device(device)
    rng, size, rank, results = np.random.default_rng(0), dist.size(), dist.rank(), []
    forms = itertools.cycle(["allreduce", "allreduce_async_", "reducescatter", "allreduce_"])
    for dtype, scaled in itertools.product(Torch.dtypes, (False, True)):
        for op in ops_for(dtype):
            form, factors = next(forms), (1.0, 1.0)
            shape = draw_shape(rng, fewest_axes=form == "reducescatter")
            inputs = [draw(rng, shape, dtype) for _ in range(size)]
            if scaled and dtype != "bool":
                factors = (0.5, 3.0)
                inputs = [np.asarray(x % 11) if x.dtype.kind in "iu" else x for x in inputs]
            tensor = tensor_of(inputs[rank], device, [pick(rng, LAYOUTS) for _ in inputs][rank])
            result = call(
                form, tensor, op=op, prescale_factor=factors[0], postscale_factor=factors[1]
            )
            assert result.device == tensor.device and (result is tensor) == form.endswith("_")
            if result is not tensor:
                assert_same(values_of(tensor), inputs[rank])
            if form == "reducescatter":
                inputs = [np.array_split(values, size)[rank] for values in inputs]
            else:
                results.append(values_of(result))
            assert_reduced(values_of(result), inputs, op, *factors)
    for own, first in zip(results, dist.broadcast_object(results), strict=True):
        assert_same(own, first)


@on_each_device(4)
@pytest.mark.parametrize("hosts", [[[0, 1], [2, 3]], [[0, 2, 3], [1]], [[0], [1, 3], [2]]])
def test_reductions_within_each_host_first(device, hosts):
    def connect(group, device):
        connected = connecting.connect(group, device)
        connected.hosts = hosts
        return connected

    use_device(device)
    rng, rank = np.random.default_rng(0), dist.rank()
    with (
        mock.patch.object(channel, "connect", connect),
        mock.patch.object(scatter, "CHUNK_ELEMENTS", 8),
    ):
        for dtype, op, rows in itertools.product(
            [torch.float16, torch.bfloat16, torch.float32, torch.int16], [Sum, Min, Max], [1, 7]
        ):
            inputs = torch.from_numpy(rng.integers(-9, 9, (4, rows, 3))).to(device, dtype)
            factor = -2 if dtype.is_floating_point else 1
            whole = {Sum: torch.sum, Min: torch.amin, Max: torch.amax}[op](inputs * factor, 0)
            details = {"op": op, "prescale_factor": factor}
            assert dist.allreduce(inputs[rank], **details).tolist() == whole.tolist()
            own = dist.reducescatter(inputs[rank], **details)
            assert own.tolist() == whole.tensor_split(4)[rank].tolist()
        # A host's sum neither overflows on its way to a mean, nor loses the least values of a sum.
        half = torch.tensor([65504, 2.0**-24], dtype=torch.float16, device=device)
        assert dist.allreduce(half[:1] / 2).item() == 65504 / 2
        assert dist.allreduce(half[1:], op=Sum).item() == 2.0**-22


@on_each_device(3)
def test_moves_of_any_dtype_shape_and_layout(device):
    check_moves(device, {"broadcast", "allgather", "alltoall"})


def check_moves(device, routes):
    use_device(device)
    rng, size, rank = np.random.default_rng(1), dist.size(), dist.rank()
    gathered_rows = itertools.cycle([(2, 2, 2), (3, 2, 3), (0, 9, 1), (0, 0, 0)])
    with traffic() as sent:
        for number, dtype in enumerate(Torch.dtypes):
            suffix, rest, root = "_async" * (number % 2), draw_shape(rng), number % size
            layout = [pick(rng, LAYOUTS) for _ in range(size)][rank]
            inputs = [draw(rng, rest, dtype) for _ in range(size)]
            for form in (f"broadcast{suffix}", f"broadcast{suffix}_"):
                result = call(form, tensor_of(inputs[rank], device, layout), root)
                assert_same(values_of(result), inputs[root])

            inputs = [draw(rng, (rows, *rest), dtype) for rows in next(gathered_rows)[:size]]
            result = call(f"allgather{suffix}", tensor_of(inputs[rank], device, layout))
            assert_same(values_of(result), np.concatenate(inputs))

            splits = rng.integers(3, size=(size, size))
            parts = [[draw(rng, (rows, *rest), dtype) for rows in own] for own in splits]
            tensor = tensor_of(np.concatenate(parts[rank]), device, layout)
            result, received = call(f"alltoall{suffix}", tensor, splits[rank])
            assert_same(values_of(result), np.concatenate([own[rank] for own in parts]))
            assert received.tolist() == splits[:, rank].tolist()
        scalars = [torch.tensor(rank, device=device).to(t) for t in (torch.int8, torch.float8_e5m2)]
        for result in dist.grouped_allgather(scalars):
            assert result.float().tolist() == list(range(size))
    assert {name for name, _ in sent} == routes


@on_each_device(1)
def test_a_job_of_one(device):
    restart(transport="torch")
    test_reductions_of_any_dtype_op_shape_and_layout(device)
    test_moves_of_any_dtype_shape_and_layout(device)


@on_each_device(1)
def test_one_rank_needs_no_backend_unless_it_asks_for_one(device):
    def connect(group, device):
        settings = dataclasses.replace(group.settings, transport="auto")
        return connecting.connect(mock.Mock(place=group.place, settings=settings), device)

    restart(transport="torch")  # or no CPU tensor would come this way
    with mock.patch.object(channel, "connect", connect):
        test_reductions_of_any_dtype_op_shape_and_layout(device)
        check_moves(device, set())


@on_gloo(1)
def test_a_gpu_that_only_lags_when_the_job_breaks_does_not_abort_it():
    restart(transport="torch")
    looks, has_caught_up = itertools.count(), threading.Event()

    def watch(*_):
        if threading.current_thread().name == "distopt-torch":
            raise dist.DistoptError("a wait for a collective was interrupted.")

    def is_done(_):
        if next(looks) == 2:
            has_caught_up.set()
        return has_caught_up.is_set()

    with (
        mock.patch.object(_core, "watch_external", watch),
        mock.patch.object(gpus.Ordering, "is_done", is_done),
        mock.patch.object(channel.Channel, "_carry", lambda _, sent: sent.gpus.append("a GPU")),
        mock.patch.object(channel, "_GRACE_SECONDS", 1e6),
        mock.patch.object(channel.exits, "fail") as fail,
    ):
        dist.allreduce(torch.ones(1))
        has_caught_up.wait()
    assert not fail.called


@on_gloo(2)
def test_the_store_that_nccl_polls_outlives_the_link_of_rank_0():
    with (
        mock.patch.object(torch.distributed, "is_nccl_available", lambda: True),
        mock.patch.object(gpus, "identity", lambda _: f"GPU {dist.rank()}"),
        mock.patch.multiple(connecting, _nccl=lambda *_: mock.Mock(), _nccl_stores=[]),
    ):
        own = connecting.connect(current_world(), torch.device("cuda"))
        dist.barrier()
        if dist.rank() == 0:
            own.close()
        dist.barrier()
        assert dist.rank() == 0 or not own._store.check(["a key"])
        dist.barrier()


@on_each_device(3)
def test_what_travels_where(device):
    use_device(device)
    own = torch.full((6,), dist.rank() + 1.0, device=device)
    scattered = [("alltoall", 12), ("allgather", 12)]
    for arguments, expected, route in [
        ({"tensor": own}, 2, [("sum", 24)]),
        ({"tensor": own.long(), "op": Sum}, 6, [("sum", 48)]),
        ({"tensor": own.half()}, 2, scattered),
        ({"tensor": own, "compression": dist.Compression.bf16}, 2, scattered),
        ({"tensor": own.long(), "postscale_factor": 0.8}, 1, [("host", 48)]),
        ({"tensor": own * 0 + 5, "op": Adasum}, 5, [("host", 24)]),
    ]:
        with traffic() as sent:
            assert dist.allreduce(**arguments).tolist() == [expected] * 6
        assert sent == route
    with traffic() as sent:
        means = dist.grouped_allreduce([own, own.int(), own[0]])
        assert dist.allreduce(own[:0]).shape == (0,)
    assert [mean.sum().item() for mean in means] == [12, 12, 2]
    assert sent == [("sum", 28), ("host", 24)]


@on_each_device(3)
def test_extreme_values_and_unusual_tensors(device):
    use_device(device)
    rank = dist.rank()
    nan_here = torch.where(torch.arange(3) == rank, torch.nan, 1).to(device)
    assert all(dist.allreduce(nan_here, op=op).isnan().all() for op in (Min, Max))
    largest = torch.tensor([65504], dtype=torch.float16, device=device)
    assert dist.allreduce(largest).item() == 65504
    # Added in bfloat16, the ones would be lost.
    addend = torch.full((3,), 1.0, dtype=torch.bfloat16, device=device)
    addend[rank] = 256
    assert dist.allreduce(addend, op=Sum).tolist() == [258] * 3

    base = torch.tensor([1 + 2j, 3 - 4j], device=device)
    for make in (
        lambda: base.clone().conj(),
        lambda: base[:1].clone().conj().imag,
        lambda: base[:1].clone().imag,
        lambda: base.to(torch.complex32),
        lambda: torch.nn.Parameter(base.real.clone()),
        torch.inference_mode()(lambda: torch.ones(3, 2, device=device).t()),
    ):
        tensor, expected = make(), make().detach().to(torch.complex64)
        gathered = dist.allgather(tensor)
        assert not gathered.is_inference()
        assert torch.equal(gathered.to(expected.dtype), torch.cat([expected] * 3))
        for result in (dist.allreduce(tensor, op=Sum), dist.allreduce_(tensor, op=Sum)):
            assert torch.equal(result.to(expected.dtype), 3 * expected)
    with pytest.raises(ValueError, match="share memory"):
        dist.grouped_allreduce_([base, base[1:]])
    with pytest.raises(ValueError, match="expanded"):
        dist.allreduce_(base[0].expand(2))


@on_each_device(2)
def test_buckets_follow_the_threshold(device):
    use_device(device)
    lengths = [10, 10, 100, 5, 10]
    for threshold, sizes in [("", [540]), ("100", [100, 400, 40]), ("0", [40, 40, 400, 20, 40])]:
        restart(fusion_threshold="8" if dist.rank() else threshold)
        tensors = [torch.arange(n, device=device) + 2.0 * dist.rank() for n in lengths]
        with traffic() as sent:
            dist.grouped_allreduce_(tensors)
        assert sent == [("sum", size) for size in sizes]
        assert [t.tolist() for t in tensors] == [list(range(1, n + 1)) for n in lengths]


@on_each_device(2)
def test_weights_wire_types_and_declining(device):
    use_device(device)
    rank, run = dist.rank(), channel.channel_of(current_world()).run
    for wire in (None, "float16"):
        # 3 items with a mean of 1 and one of 5, under a loss scale whose inverse is 0 in float16.
        gradient = torch.full((2, 3), [3.0, 5.0][rank], device=device)
        tensors = [None, gradient.t().contiguous().t() if rank else gradient]
        request = Transfer(ALLREDUCE, tensors, None, "g", dist.Average, 1.0, 2.0**-30)
        request.sums, request.weighted, request.wire = ([3, 1][rank], 0, 0, 7), True, wire
        run(request)
        assert (tensors[1] == 2.0**-29).all() and list(request.sums) == [4, 0, 0, 14]
    gradient = torch.ones(2, device=device)
    request = Transfer(ALLREDUCE, [gradient][:rank], None, "g")
    request.tentative = True
    run(request)
    assert request.declined and gradient.tolist() == [1, 1]
    with pytest.raises(_core.NeedsCopy):
        Transfer(ALLREDUCE, [torch.ones(4, device=device)[::2]], None, "g")


@on_each_device(2)
def test_compression_rounds_as_the_core_does(device):
    use_device(device)
    array = np.random.default_rng(dist.rank()).standard_normal((7, 3), np.float32)
    for form, name, op in itertools.product(
        ["allreduce", "reducescatter"], ["fp16", "bf16"], [dist.Average, Max]
    ):
        details = {"op": op, "prescale_factor": 0.25, "postscale_factor": 2.0**-30}
        expected = getattr(distopt, form)(
            array, compression=getattr(distopt.Compression, name), **details
        )
        compression = getattr(dist.Compression, name)
        result = call(form, tensor_of(array, device), compression=compression, **details)
        assert_same(values_of(result), expected)
        assert expected.all()


@on_each_device(3)
def test_named_requests_in_any_order(device):
    use_device(device)
    order = np.random.default_rng(dist.rank()).permutation(30).tolist()
    tensors = {i: torch.full((4,), i + dist.rank(), device=device).float() for i in order}
    handles = {i: dist.allreduce_async_(tensors[i], name=str(i)) for i in order}
    while not all(map(dist.poll, handles.values())):
        os.sched_yield()
    for i in reversed(order):
        assert dist.synchronize(handles[i]).tolist() == [i + 1] * 4


@on_each_device(2)
def test_a_rank_that_is_blocked_elsewhere_still_takes_part(device):
    use_device(device)
    rank = dist.rank()
    # The first also connects, and the integers go through the host.
    for dtype, meet in [
        (torch.float32, lambda: MPI.COMM_WORLD.sendrecv(0, 1 - rank, source=1 - rank)),
        (torch.int32, dist.barrier),
    ]:
        handle = dist.allreduce_async(torch.tensor(2 * rank, device=device).to(dtype), name="x")
        if rank == 0:
            meet()
        assert dist.synchronize(handle).item() == 1
        if rank == 1:
            meet()
    handle = dist.allreduce_async(torch.tensor(2 * rank, device=device), name="last")
    if rank == 0:
        dist.shutdown()
    assert dist.synchronize(handle).item() == 1


@on_each_device(2)
def test_mismatches_change_nothing_and_the_job_goes_on(device):
    use_device(device)
    rank, own = dist.rank(), torch.ones(2, 3, device=device)
    on_host = own.cpu() if device == "cuda" else None
    for mistake, message in [
        (lambda: dist.allreduce_(own.view(3, 2) if rank else own, name="w"), r"'w'.*\(3, 2\)"),
        (lambda: dist.allreduce_(own.int() if rank else own, op=Sum), "int32 on rank 1"),
        (lambda: dist.broadcast_(own, rank), "root_rank"),
        (lambda: dist.allreduce_(own, name=str(rank)), "different collectives"),
        (
            lambda: distopt.allreduce(own.cpu().numpy()) if rank else dist.allreduce(own),
            "carries|CUDA",
        ),
        *[(lambda: dist.allreduce(on_host if rank else own), "CUDA")] * (device == "cuda"),
    ]:
        with pytest.raises(MismatchError, match=message):
            mistake()
    assert dist.allreduce(own, op=Sum).tolist() == [[2] * 3] * 2


@on_each_device(2)
def test_gradients(device):
    use_device(device)
    rank = dist.rank()
    own = torch.ones(rank + 1, device=device, requires_grad=True)
    whole = dist.broadcast(dist.allreduce(dist.allgather(own), op=Sum), 1)
    with traffic() as sent:
        (whole * torch.tensor([1.0, 2.0, 3.0], device=device)).sum().backward()
    assert own.grad.tolist() == [[4], [8, 12]][rank] and sent == [("sum", 12)] * 3


@on_each_device(4)
def test_process_sets_have_their_own_links_and_global_roots(device):
    use_device(device)
    rank = dist.rank()
    own_set = [dist.add_process_set(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    root = own_set.ranks[1]
    own = torch.full((2,), float(rank), device=device, requires_grad=True)
    model = torch.nn.Linear(1, 1, device=device)
    torch.nn.init.constant_(model.weight, rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=rank + 1, momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = model.weight.detach().clone()
    with traffic() as sent:
        assert dist.allreduce(own, process_set=own_set).tolist() == [root - 1] * 2
        dist.broadcast(own, root, process_set=own_set).sum().backward()
        dist.broadcast_parameters(model.state_dict(), root, own_set)
        dist.broadcast_optimizer_state(optimizer, root, model, own_set)
    assert [name for name, _ in sent] == ["sum", "broadcast", "sum", "broadcast", "broadcast"]
    assert own.grad.tolist() == [2 * (rank == root)] * 2
    assert model.weight.item() == optimizer.state[model.weight]["momentum_buffer"].item() == root
    assert optimizer.param_groups[0]["lr"] == root + 1
    assert dist.allreduce(own, op=Sum).tolist() == [6, 6]


@on_gloo(2)
def test_where_the_backend_cannot_run_the_host_carries_all_after_one_warning():
    rank, warnings = dist.rank(), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(torch.distributed, "is_gloo_available", lambda: rank == 0)
        )
        stack.enter_context(
            mock.patch.object(connecting.logger, "warning", lambda text, why: warnings.append(why))
        )
        sent, own = stack.enter_context(traffic()), torch.arange(2.0) + 10 * rank
        assert dist.allreduce(own).tolist() == [5, 6]
        assert dist.broadcast(own, 1).tolist() == [10, 11]
        assert dist.allgather(own[rank:]).tolist() == [0, 1, 11]
        assert dist.reducescatter(own).tolist() == [5 + rank]
        assert dist.alltoall(own, [2, 0])[0].tolist() == [[0, 1, 10, 11], []][rank]
    assert [name for name, _ in sent] == ["host"] * 5
    assert warnings == [["the PyTorch of rank 1 was built without Gloo."], []][rank]
