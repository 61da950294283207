"""TensorFlow's private names for what happens while a `tf.function` is traced."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from weightbook._compat import wrapping


def call_module(
    module: str,
    operands: Sequence[tf.Tensor],
    results: Sequence[tf.TensorSpec],
    platforms: Sequence[str],
) -> list[tf.Tensor]:
    """Runs the function `main` of a StableHLO module. Only a jitted function may call this."""
    from tensorflow.compiler.tf2xla.python import xla

    shapes, dtypes = [spec.shape for spec in results], [spec.dtype for spec in results]
    return xla.call_module(
        operands, version=9, module=module, Tout=dtypes, Sout=shapes, platforms=platforms
    )


def called_graph(op: tf.Operation, name: str, shapes: Sequence[tf.TensorShape]) -> tf.Graph:
    """The graph of a function that the op calls, such as a loop's body, for these arguments."""
    from tensorflow.python.ops import control_flow_util_v2  # noqa: TID251

    return control_flow_util_v2.get_func_graph(op, list(shapes), name)


def replace_input(op: tf.Operation, tensor: tf.Tensor) -> None:
    """Changes the first input of an op in a graph that is still being traced."""
    wrapping.attribute(op, "_update_input")(0, tensor)


def when_trace_ends(callback: Callable[[], None]) -> None:
    """Calls it, perhaps more than once, when this thread leaves the graph that it is tracing.

    The graph can then still take ops, but TensorFlow may no longer order the stateful ones.
    """
    from tensorflow.python.framework import ops  # noqa: TID251

    ops.add_exit_callback_to_default_func_graph(callback)


def enclosing_graphs() -> list[tf.Graph]:
    """The graph that is being traced, and those of the functions whose traces have led to it."""
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].building_function:
        graphs.append(wrapping.attribute(graphs[-1], "outer_graph"))
    return graphs[:-1]


def is_compiled() -> bool:
    """Whether this thread is tracing a function for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None  # noqa: TID251


def is_saving() -> bool:
    """Whether this thread is tracing functions for a SavedModel."""
    from tensorflow.python.saved_model import save_context  # noqa: TID251

    return save_context.in_save_context()
