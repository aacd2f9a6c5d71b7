"""What a graph learns only when it runs: a rank's place, and who joined last."""

import tensorflow as tf

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.base.identity import distinct
from distopt.tensorflow import native, xla
from distopt.tensorflow.variables import backend_variable
from distopt.traced import callbacks, graph_calls, learners


def rank_op(name: str | None = None) -> tf.Tensor:
    """`rank()`, as an int32 tensor that is read when the graph runs."""
    return _ask("rank", name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """`local_rank()`, likewise."""
    return _ask("local_rank", name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """`local_size()`, likewise."""
    return _ask("local_size", name)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """The number of ranks in a process set, likewise."""
    return _ask("size", name, process_set_id)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if this rank is in the set, and else 0, likewise.

    It is `PROCESS_SET_ERROR_INIT` before `init()`, and `PROCESS_SET_ERROR_UNKNOWN_SET` if no set
    has that id.
    """
    return _ask("included", name, process_set_id)


@native.entry_point
def join() -> tf.Tensor:
    """Shadows the other ranks' allreduces until all have called it.

    Returns the last rank to do so, whose weights all then have, as an int32 tensor.
    """
    if xla.is_compiling():
        raise DistoptError(
            "XLA cannot compile join(), which changes variables behind its back. Call it outside "
            "the function that has jit_compile=True."
        )
    if tf.executing_eagerly():
        return _ask("join", None)
    trained = learners.trained_learners()
    for learner in trained:
        learner.before_join()
    touched = [backend_variable(v) for learner in trained for v in learner.touched()]
    variables = distinct(v for v in touched if isinstance(v, tf.Variable))
    with tf.control_dependencies(_rewrite(variables)):
        last = _ask("join", None)
    with tf.control_dependencies([last]):
        _rewrite(variables)
    return last


def _rewrite(variables: list[tf.Variable]) -> list[tf.Operation]:
    """Writes that change nothing, but that TensorFlow orders with all other uses."""
    return [v.assign(v.read_value(), read_value=False) for v in variables]


@native.entry_point
def _ask(question: str, name: str | None, process_set_id: int = 0) -> tf.Tensor:
    process_set_id = check_integer("process_set_id", process_set_id, 0, 2**31 - 1)
    if tf.executing_eagerly():
        return tf.constant(callbacks.answer(question, process_set_id), tf.int32)
    [answer] = native.exchange(graph_calls.question(question, process_set_id), [tf.constant(0)])
    return tf.identity(answer, name)
