"""Horovod's documented names and signatures, and what docs/reference.md says of them."""

import importlib
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import distopt
from distopt.cli import flags
from distopt.horovod.modules import REFUSALS, SOURCES
from distopt.world import settings
from distopt.world.lifecycle import current_world
from horovod_views import view_of

GUIDE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
COLUMNS = ("horovod.torch", "horovod.tensorflow", "horovod.keras")

SET = "process_set=global_process_set"
NONE = "compression=Compression.none"
FACTORS = "prescale_factor=1.0, postscale_factor=1.0"
DEVICES = "device_dense='', device_sparse=''"
SCOPED = f"name=None, ignore_name_scope=False, {SET}"
TAPE = (
    f"gradtape, {DEVICES}, {NONE}, sparse_as_dense=False, op=Average, "
    f"gradient_predivide_factor=1.0, num_groups=0, groups=None, {SET}"
)
KERAS_OPTIMIZER = (
    f"optimizer, name=None, {DEVICES}, {NONE}, sparse_as_dense=False, "
    "gradient_predivide_factor=1.0, op=Average"
)
PASSES = "backward_passes_per_step=1, average_aggregated_gradients=False"

# Names, and the parameters that they begin with. Any further one must be optional.
EVERYWHERE = {
    "init": "comm=None, process_sets=None",
    "start_timeline": "file_path, mark_cycles=False",
    "ProcessSet": "ranks_or_comm",
    "add_process_set remove_process_set": "process_set",
    "shutdown is_initialized stop_timeline rank size local_rank local_size cross_rank cross_size "
    "is_homogeneous mpi_built mpi_enabled mpi_threads_supported gloo_built gloo_enabled nccl_built "
    "ddl_built ccl_built cuda_built rocm_built": "",
}
TENSORFLOW_OBJECTS = {
    "broadcast_object": f"obj, root_rank=0, session=None, name=None, {SET}",
    "allgather_object": f"obj, session=None, name=None, {SET}",
    "broadcast_global_variables": "root_rank",
}
SIGNATURES = {
    "horovod.torch": {
        "allreduce": f"tensor, average=None, name=None, {NONE}, op=None, {FACTORS}, {SET}",
        "allreduce_ allreduce_async allreduce_async_": (
            f"tensor, average=None, name=None, op=None, {FACTORS}, {SET}"
        ),
        "grouped_allreduce": f"tensors, average=None, name=None, {NONE}, op=None, {FACTORS}, {SET}",
        "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_": (
            f"tensors, average=None, name=None, op=None, {FACTORS}, {SET}"
        ),
        "sparse_allreduce_async": f"tensor, name, op, {SET}",
        "allgather allgather_async": f"tensor, name=None, {SET}",
        "grouped_allgather grouped_allgather_async": f"tensors, name=None, {SET}",
        "broadcast broadcast_ broadcast_async broadcast_async_": (
            f"tensor, root_rank, name=None, {SET}"
        ),
        "alltoall alltoall_async": f"tensor, splits=None, name=None, {SET}",
        "reducescatter": f"tensor, name=None, {NONE}, op=Average, {SET}, {FACTORS}",
        "reducescatter_async": f"tensor, name=None, op=Average, {SET}, {FACTORS}",
        "grouped_reducescatter": f"tensors, name=None, {NONE}, op=Average, {SET}, {FACTORS}",
        "grouped_reducescatter_async": f"tensors, name=None, op=Average, {SET}, {FACTORS}",
        "poll synchronize": "handle",
        "join": "device=-1",
        "barrier": SET,
        "broadcast_parameters": f"params, root_rank, {SET}",
        "broadcast_optimizer_state": f"optimizer, root_rank, model=None, {SET}",
        "broadcast_object": f"obj, root_rank=0, name=None, {SET}",
        "allgather_object": f"obj, name=None, {SET}",
        "DistributedOptimizer": (
            f"optimizer, named_parameters=None, {NONE}, backward_passes_per_step=1, op=Average, "
            "gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, "
            f"{SET}"
        ),
        "SyncBatchNorm": (
            "num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True"
        ),
    },
    "horovod.tensorflow": {
        **TENSORFLOW_OBJECTS,
        "allreduce": (
            f"tensor, average=None, {DEVICES}, {NONE}, op=None, {FACTORS}, name=None, {SET}, "
            "ignore_name_scope=False"
        ),
        "grouped_allreduce": (
            f"tensors, average=None, {DEVICES}, {NONE}, op=None, {FACTORS}, {SET}, "
            "ignore_name_scope=False, name=None"
        ),
        "allgather": f"tensor, {SCOPED}",
        "grouped_allgather": f"tensors, {SCOPED}",
        "broadcast": f"tensor, root_rank, {SCOPED}",
        "broadcast_": f"variables, root_rank, name=None, {SET}",
        "alltoall": f"tensor, splits=None, {SCOPED}",
        "reducescatter": (
            f"tensor, device_dense='', {NONE}, op=Average, name=None, {SET}, "
            f"ignore_name_scope=False, {FACTORS}"
        ),
        "grouped_reducescatter": f"tensors, device_dense='', {NONE}, op=Average, {SET}, {FACTORS}",
        "broadcast_variables": f"variables, root_rank, {SET}, inplace=False",
        "broadcast_object_fn": f"root_rank=0, session=None, name=None, {SET}",
        "join SyncBatchNormalization": "",
        "rank_op local_rank_op local_size_op": "name=None",
        "size_op process_set_included_op": "process_set_id=0, name=None",
        "DistributedGradientTape": f"{TAPE}, scale_local_gradients=True",
        "PartialDistributedGradientTape": f"{TAPE}, local_layers=None, scale_local_gradients=True",
        "DistributedOptimizer": (
            f"optimizer, name=None, use_locking=False, {DEVICES}, {NONE}, sparse_as_dense=False, "
            "backward_passes_per_step=1, op=Average, gradient_predivide_factor=1.0, "
            f"average_aggregated_gradients=False, num_groups=0, groups=None, {SET}, "
            "scale_local_gradients=True"
        ),
    },
    "horovod.tensorflow.keras": {
        **TENSORFLOW_OBJECTS,
        "allreduce": f"value, name=None, average=None, {FACTORS}, op=None, {NONE}",
        "allgather": "value, name=None",
        "broadcast": "value, root_rank, name=None",
        "reducescatter": "value, name=None, op=Average",
        "load_model": "filepath, custom_optimizers=None, custom_objects=None",
        "DistributedOptimizer": (
            f"{KERAS_OPTIMIZER}, {PASSES}, num_groups=0, groups=None, {SET}, "
            "scale_local_gradients=True"
        ),
        "PartialDistributedOptimizer": (
            f"{KERAS_OPTIMIZER}, {PASSES}, groups=None, {SET}, local_layers=None, "
            "scale_local_gradients=True"
        ),
        "callbacks.BroadcastGlobalVariablesCallback": "root_rank, device='', local_variables=None",
        "callbacks.MetricAverageCallback": "device=''",
        "callbacks.LearningRateScheduleCallback": (
            "initial_lr, multiplier, start_epoch=0, end_epoch=None, staircase=True, "
            "momentum_correction=True, steps_per_epoch=None"
        ),
        "callbacks.LearningRateWarmupCallback": (
            "initial_lr, warmup_epochs=5, momentum_correction=True, steps_per_epoch=None, verbose=0"
        ),
        "callbacks.BestModelCheckpoint": (
            "monitor='val_loss', verbose=0, save_weights_only=False, mode='auto', save_freq='epoch'"
        ),
    },
}
SIGNATURES["horovod.keras"] = SIGNATURES["horovod.tensorflow.keras"] | {
    "DistributedOptimizer": f"{KERAS_OPTIMIZER}, num_groups=0, groups=None",
    "callbacks.BestModelCheckpoint": (
        "monitor='val_loss', verbose=0, mode='auto', save_freq='epoch'"
    ),
}


def find(module, name):
    found = view_of(module)
    for part in name.split("."):
        is_module = (path := f"{module}.{part}") in SOURCES
        found = view_of(path) if is_module else getattr(found, part)
    return found


def rows_under(heading):
    section = GUIDE.split(f"\n### {heading}\n")[1].split("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [(re.findall("`(.+?)`", first), *map(str.strip, rest)) for first, *rest in rows]


def named_under(heading):
    return {name for names, *_ in rows_under(heading) for name in names}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("module", SIGNATURES)
def test_the_signatures_are_horovods(module):
    scope = {name: find(module, name) for name in ("Average", "Compression", "global_process_set")}
    for names, text in (EVERYWHERE | SIGNATURES[module]).items():
        expected = list(inspect.signature(eval(f"lambda {text}: 0", scope)).parameters.values())
        for name in names.split():
            ours = inspect.signature(find(module, name)).parameters.values()
            ours = [each.replace(annotation=each.empty) for each in ours]
            assert ours[: len(expected)] == expected, name
            for further in ours[len(expected) :]:
                assert "=" in str(further) or "*" in str(further), name
            assert name in named_under("Horovod's names")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("module", COLUMNS)
def test_the_guide_gives_the_true_state_of_each_name(module):
    for names, *cells in rows_under("Horovod's names"):
        state = cells[COLUMNS.index(module)]
        assert state in ("yes", "raises", "")
        for name in names if state else ():
            # The methods of an optimizer are those of distopt's class.
            found = attrgetter(name)(importlib.import_module(SOURCES[module]))
            assert name.split(".")[0] in {*view_of(module).__all__, "callbacks"}
            if state == "raises":
                with pytest.raises(distopt.DistoptError):
                    found(0)


@pytest.mark.ranks(1)
def test_the_shims_optimizers_do_not_broadcast_unless_asked():
    for module in (*COLUMNS, "horovod.tensorflow.keras"):
        signature = inspect.signature(view_of(module).DistributedOptimizer)
        assert signature.parameters["broadcast"].default is False


@pytest.mark.ranks(2)
def test_the_shims_optimizer_leaves_each_rank_its_weights():
    for options, expected in [({}, distopt.rank()), ({"broadcast": True}, 0)]:
        weight = torch.nn.Parameter(torch.tensor(float(distopt.rank())))
        view_of("horovod.torch").DistributedOptimizer(torch.optim.SGD([weight]), **options)
        assert weight.item() == expected


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
def test_the_shims_keras_collectives_give_tensorflows_tensors():
    import tensorflow as tf

    for hvd in map(view_of, ("horovod.keras", "horovod.tensorflow.keras")):
        rank = hvd.rank()
        for result, dtype, expected in [
            (hvd.allreduce(rank + 0.5, "loss", False), tf.float32, 2),
            (hvd.broadcast(value=rank, root_rank=1), tf.int32, 1),
            (hvd.allgather(tf.Variable([rank], dtype=tf.int64)), tf.int64, [0, 1]),
            (hvd.reducescatter([2.0 * rank] * 2), tf.float32, [1]),
        ]:
            assert (result.dtype, result.numpy().tolist()) == (dtype, expected)
    with pytest.raises(TypeError, match=r"those of distopt\.tensorflow"):
        tf.function(hvd.allreduce)(tf.ones(1))


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
def test_the_variables_of_tf_keras_optimizers_can_be_broadcast():
    """The newer ones give a list that can also be called."""
    import tensorflow as tf
    import tf_keras

    hvd = view_of("horovod.tensorflow")
    for module in tf_keras.optimizers, tf_keras.optimizers.legacy:
        optimizer = module.Adam(beta_1=0.5)
        optimizer.apply_gradients([(tf.constant(6.0 * hvd.rank()), tf.Variable(0.0))])
        hvd.broadcast_variables(optimizer.variables(), root_rank=1)
        assert optimizer.variables()[1].numpy() == 3
    with pytest.raises(TypeError, match="list of variables, not method"):
        hvd.broadcast_variables(optimizer.variables, root_rank=1)


@pytest.mark.ranks(2, transports=["auto", "torch"])
def test_the_queries_tell_the_truth():
    assert distopt.mpi_built() and distopt.mpi_enabled() and distopt.mpi_threads_supported()
    assert distopt.gloo_built() == torch.distributed.is_gloo_available()
    assert distopt.gloo_enabled() == (current_world().settings.transport == "torch")
    assert bool(distopt.nccl_built()) == torch.distributed.is_nccl_available()
    assert distopt.cuda_built() == (torch.backends.cuda.is_built() and not distopt.rocm_built())
    assert not distopt.ddl_built() and not distopt.ccl_built()


def test_the_guide_lists_every_module_flag_and_variable():
    assert named_under("Horovod's modules") == {*SOURCES, *REFUSALS, "horovod.run"}
    refused = {flag for _, group in flags.REFUSED for flag in group}
    known = {*flags.make_parser().values_of, *refused}
    assert named_under("Flags of distoptrun") == known
    read = set(re.findall(r"\bHOROVOD_\w+", inspect.getsource(settings)))
    assert {row[-1].strip("`") for row in rows_under("Settings")} - {""} == read
