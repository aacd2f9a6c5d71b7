"""A wrong argument gets an error that names it, and nothing is sent or changed."""

import re

import numpy as np
import pytest

import distopt
from collective_cases import load, on_each_adapter
from distopt import Average, Min, Sum


@pytest.mark.ranks(1, 2)
@on_each_adapter
def test_wrong_arguments(adapter):
    module, kind = load(adapter)
    own = kind.wrap(np.full(3, distopt.rank() + 1.0))
    flags, waves = kind.wrap(np.ones(2, bool)), kind.wrap(np.ones(2, complex))
    scalar, size = kind.wrap(np.array(1.0)), distopt.size()
    reductions = ["allreduce", "allreduce_", "allreduce_async_", "reducescatter"]
    cases = [
        (reductions, {"op": "sum"}, TypeError, "op must"),
        (reductions, {"op": 1}, TypeError, "op must"),
        (reductions, {"name": 7}, TypeError, "name must"),
        (reductions, {"prescale_factor": "2"}, TypeError, "prescale_factor"),
        (reductions, {"prescale_factor": np.complex64(1j)}, TypeError, "prescale_factor"),
        (reductions, {"prescale_factor": 10**400}, ValueError, "prescale_factor"),
        (reductions, {"postscale_factor": float("nan")}, ValueError, "postscale_factor"),
        (reductions, {"process_set": [0]}, TypeError, "process_set"),
        (reductions, {"tensor": None}, TypeError, "tensor must"),
        (reductions, {"tensor": flags, "op": Average}, ValueError, "Average.*bool"),
        (reductions, {"tensor": flags, "op": Sum, "prescale_factor": 2}, ValueError, "bool"),
        (reductions, {"tensor": waves, "op": Min}, ValueError, "Min.*complex"),
        (reductions[:3], {"op": Sum, "average": True}, ValueError, "not both"),
        (reductions[:3], {"average": Sum}, TypeError, "average must"),
        (reductions[:3], {"average": own}, TypeError, "average must"),
        (["allreduce", "reducescatter"], {"compression": "fp16"}, TypeError, "compression"),
        (["broadcast_"], {"root_rank": size}, ValueError, "root_rank"),
        (["broadcast_"], {"root_rank": -1}, ValueError, "root_rank"),
        (["broadcast_"], {"root_rank": 0.0}, TypeError, "root_rank"),
        (["reducescatter", "alltoall"], {"tensor": scalar}, ValueError, "0-d"),
        (["alltoall"], {"splits": [1] * size}, ValueError, "add up"),
        (["alltoall"], {"splits": [3] + [0] * size}, ValueError, "one entry for each"),
        (["alltoall"], {"splits": [4, -1]}, ValueError, "splits"),
        (["alltoall"], {"splits": [1.5, 1.5]}, ValueError, "splits"),
        (["alltoall"], {"splits": 3}, ValueError, "splits"),
    ]
    # One rank alone makes the mistakes, so anything that it sent would meet the call at the end.
    for functions, arguments, error, message in cases if distopt.rank() == 0 else []:
        for function in functions:
            with pytest.raises(error, match=message):
                getattr(module, function)(**{"tensor": own, **arguments})
    with pytest.raises(TypeError, match="list or tuple"):
        module.grouped_allreduce_(own)
    with pytest.raises(TypeError, match="tensor must"):
        module.grouped_allreduce_([own, "text"])
    for overlapping in ([own, own], [own[:2], own[1:]]):
        with pytest.raises(ValueError, match="share memory"):
            module.grouped_allreduce_(overlapping, op=Sum)
    assert module.allgather(own).tolist() == np.repeat(np.arange(size) + 1, 3).tolist()


@pytest.mark.ranks(2)
def test_rows_that_do_not_divide_need_splits():
    with pytest.raises(ValueError, match="pass splits"):
        distopt.alltoall(np.ones(3))


@pytest.mark.ranks(1)
def test_unfit_arrays():
    import torch

    for array, message in [
        (np.array(["a"]), "dtype"),
        (np.array([None]), "dtype"),
        (np.zeros(1, "M8[s]"), "dtype"),
        (np.zeros(1, "i4,f4"), "dtype"),
        (np.zeros(1, "int4"), "int4"),
        (np.ma.masked_array([1.0]), "mask"),
        (torch.ones(1), r"distopt\.torch"),
    ]:
        with pytest.raises(TypeError, match=message):
            distopt.allreduce(array)
    with pytest.raises(ValueError, match="read-only"):
        distopt.allreduce_(np.frombuffer(bytes(8)))
    with pytest.raises(TypeError, match="NumPy array"):
        distopt.allreduce_([1.0])


@pytest.mark.ranks(1)
def test_unfit_tensors():
    import torch

    module, _ = load("torch")
    for tensor, error, message in [
        (np.ones(1), TypeError, r"torch\.Tensor"),
        (torch.eye(2).to_sparse(), TypeError, "sparse"),
        (torch.eye(2).to_sparse_csr(), TypeError, "sparse"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "nested"),
        (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), TypeError, "quantized"),
        (torch.ones(2, device="meta"), ValueError, "no values"),
        (torch.nn.LazyLinear(2).weight, ValueError, "no values"),
    ]:
        for function in (module.allreduce, module.allreduce_, module.allgather):
            with pytest.raises(error, match=message):
                function(tensor)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        module.allreduce(torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1)))
    with pytest.raises(ValueError, match=r"DLPack|memory of its own"):
        torch.vmap(module.allreduce)(torch.ones(2, 2))
    with pytest.raises(ValueError, match="expanded"):
        module.allreduce_(torch.ones(1).expand(2))


@pytest.mark.ranks(3)
def test_integers_are_truncated_after_prescaling_and_after_averaging():
    own = np.array([[1, -1, 3, 7], [1, -1, 3, 7], [2, -2, 3, 9]])[distopt.rank()]
    assert distopt.allreduce(own).tolist() == [1, -1, 3, 7]
    assert distopt.allreduce(own, op=Sum, prescale_factor=0.5).tolist() == [1, -1, 3, 10]
    assert distopt.allreduce(own, op=Sum, postscale_factor=0.5).tolist() == [2, -2, 4, 11]
    assert distopt.reducescatter(np.tile(own, 3), prescale_factor=0.5).tolist() == [0, 0, 1, 3]


@pytest.mark.ranks(2)
def test_horovods_order_of_arguments():
    def both():
        return [np.array([1, 2]), np.array([3.0])]

    for form in filter(re.compile(r"(grouped_)?allreduce.*").fullmatch, distopt.__all__):
        function, is_grouped = getattr(distopt, form), form.startswith("grouped")
        middle = ["x", distopt.Compression.none] if form.endswith("allreduce") else ["x"]
        for arguments, factor in [
            ([], 1),
            ([False], 2),
            ([True], 1),
            ([None, *middle, Sum, 2, 3, distopt.global_process_set], 12),
        ]:
            result = function(both() if is_grouped else both()[0], *arguments)
            result = distopt.synchronize(result) if "async" in form else result
            assert (result[0] if is_grouped else result).tolist() == [factor, 2 * factor]
    everyone, rows = distopt.global_process_set, np.arange(2)
    share = distopt.reducescatter(rows + 1, "x", distopt.Compression.none, Sum, everyone, 2, 3)
    handle = distopt.reducescatter_async(rows + 1, "x", Sum, everyone, 2, 3)
    assert share == distopt.synchronize(handle) == 12 * (distopt.rank() + 1)
    moved, received = distopt.synchronize(distopt.alltoall_async(rows, [2, 0], "x", everyone))
    assert (moved.tolist(), received.tolist()) == [([0, 1, 0, 1], [2, 2]), ([], [0, 0])][
        distopt.rank()
    ]
    for function in (distopt.reducescatter, distopt.reducescatter_async):
        with pytest.raises(RuntimeError, match="Adasum is not defined for reducescatter"):
            function(np.ones(2), op=distopt.Adasum)
