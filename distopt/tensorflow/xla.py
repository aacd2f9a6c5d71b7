"""Allreduce and broadcast under `jit_compile=True`: a StableHLO module calls the XLA handler."""

import functools

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.tensorflow import order
from distopt.tensorflow.variables import watched_by
from distopt.traced.graph_calls import XLA_TARGET, GraphCall

# The dtypes that the core can send, as MLIR spells them.
ELEMENT_TYPES = {
    tf.bool: "i1",
    tf.int8: "i8",
    tf.int16: "i16",
    tf.int32: "i32",
    tf.int64: "i64",
    tf.uint8: "ui8",
    tf.uint16: "ui16",
    tf.uint32: "ui32",
    tf.uint64: "ui64",
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float32: "f32",
    tf.float64: "f64",
    tf.complex64: "complex<f32>",
    tf.complex128: "complex<f64>",
    tf.dtypes.experimental.float8_e5m2: "f8E5M2",
    tf.dtypes.experimental.float8_e4m3fn: "f8E4M3FN",
}
_MODULE_VERSION = 9


def can_compile() -> bool:
    """Whether allreduce and broadcast can run under `jit_compile=True`."""
    return _obstacle() is None


def is_compiling() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def exchange(call: GraphCall, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    if obstacle := _obstacle():
        raise DistoptError(
            f"XLA cannot compile distopt's collectives, because {obstacle}. Pass jit_compile=False "
            "to compile() or tf.function; the model's forward pass can still be compiled by itself."
        )
    token = order.token()
    # A module must know how many dimensions its arguments have.
    sent = [tf.reshape(t, [-1]) if t.shape.rank is None else t for t in tensors]
    sent.append(
        tf.constant(0)
        if token is None
        else tf.raw_ops.ReadVariableOp(resource=token, dtype=tf.int32)
    )
    operands = [*sent, tf.constant(call.encode()), *watched_by(call.probe)]
    *results, token_out = xla.call_module(
        operands,
        version=_MODULE_VERSION,
        module=_module(operands, len(sent)),
        Tout=[tensor.dtype for tensor in sent],
        Sout=[tensor.shape for tensor in sent],
        platforms=["CPU"],
    )
    if token is not None:
        tf.raw_ops.AssignVariableOp(resource=token, value=token_out)
    return [
        tf.reshape(result, tf.shape(tensor)) if tensor.shape.rank is None else result
        for result, tensor in zip(results, tensors, strict=True)
    ]


def _obstacle() -> str | None:
    if tf.config.get_visible_devices("GPU"):
        return "they cannot run on a GPU"
    if not _register_handler():
        return f"TensorFlow {tf.__version__} does not let them in (2.22 does)"
    return None


@functools.cache
def _register_handler() -> bool:
    return _core.register_handler_with_tensorflow(XLA_TARGET)


def _module(operands: list[tf.Tensor], count: int) -> str:
    """One custom call, in place on the first `count` operands."""
    names = [f"%a{i}" for i in range(len(operands))]
    types = list(map(_type_of, operands))
    layouts = [_row_major(operand.shape.rank) for operand in operands]
    parameters = ", ".join(map("{}: {}".format, names, types))
    result_types = ", ".join(types[:count])
    aliases = ", ".join(
        f"#stablehlo.output_operand_alias<output_tuple_indices = [{i if count > 1 else ''}], "
        f"operand_index = {i}, operand_tuple_indices = []>"
        for i in range(count)
    )
    lines, attributes, module_attributes = [], "", ""
    if not all(operand.shape.is_fully_defined() for operand in operands):
        # XLA learns the shapes later. It then drops the extra operands that spell them out.
        for i, operand in enumerate(operands[:count]):
            lines += _shape_of(names[i], types[i], operand.shape.rank)
            names.append(f"{names[i]}_shape")
            types.append(f"tensor<{operand.shape.rank}xi32>")
            layouts.append(_row_major(1))
        extra = list(range(len(operands), len(names)))
        attributes = f", indices_of_shape_operands = dense<{extra}> : tensor<{count}xi64>"
        module_attributes = "attributes {jax.uses_shape_polymorphism = true}"
    shapes = "\n".join(lines)
    return f"""
        module @distopt {module_attributes} {{
          func.func public @main({parameters}) -> ({result_types}) {{
            {shapes}
            %r:{count} = stablehlo.custom_call @{XLA_TARGET}({", ".join(names)}) {{
              api_version = 4 : i32, backend_config = {{}}, has_side_effect = true,
              operand_layouts = [{", ".join(layouts)}],
              result_layouts = [{", ".join(layouts[:count])}],
              output_operand_aliases = [{aliases}]{attributes}
            }} : ({", ".join(types)}) -> ({result_types})
            return {", ".join(f"%r#{i}" for i in range(count))} : {result_types}
          }}
        }}"""


def _type_of(tensor: tf.Tensor) -> str:
    dimensions = "".join(f"{'?' if length is None else length}x" for length in tensor.shape)
    return f"tensor<{dimensions}{ELEMENT_TYPES[tensor.dtype]}>"


def _row_major(rank: int) -> str:
    return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"


def _shape_of(name: str, mlir_type: str, rank: int) -> list[str]:
    """Lines that define `<name>_shape`."""
    if rank == 0:
        return [f"{name}_shape = stablehlo.constant dense<> : tensor<0xi32>"]
    lines = []
    for axis in range(rank):
        lines += [
            f"{name}_n{axis} = stablehlo.get_dimension_size {name}, dim = {axis} "
            f": ({mlir_type}) -> tensor<i32>",
            f"{name}_v{axis} = stablehlo.reshape {name}_n{axis} : (tensor<i32>) -> tensor<1xi32>",
        ]
    parts = ", ".join(f"{name}_v{axis}" for axis in range(rank))
    part_types = ", ".join(["tensor<1xi32>"] * rank)
    joined = f"stablehlo.concatenate {parts}, dim = 0 : ({part_types}) -> tensor<{rank}xi32>"
    return [*lines, f"{name}_shape = {joined}"]
