"""The part of the core that csrc/bindings/graphs.cpp binds."""

from collections.abc import Sequence

def write_call(
    kind: int,
    name: str,
    op: int,
    prescale: float,
    postscale: float,
    root: int,
    context: str,
    labels: Sequence[str],
    /,
) -> bytes:
    """All of a request but its tensors, as the TensorFlow ops and the XLA handler read it."""

def register_tensorflow_ops() -> None:
    """Adds DistoptExchange and DistoptExchangeRows to the TensorFlow that is loaded."""

def register_handler_with_tensorflow(target: str, /) -> bool:
    """Adds the handler to TensorFlow's XLA as the custom call `target`, if that XLA allows."""

def xla_handler() -> object:
    """The handler, in a capsule for `jax.ffi.register_ffi_target`."""
