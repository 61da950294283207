"""TensorFlow's private names for what happens while a `tf.function` is traced."""

import pathlib
from collections.abc import Sequence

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


def forget_jit_compile(folder: str) -> None:
    """Rewrites a SavedModel so that its functions with `jit_compile=True` become ordinary ones."""
    from tensorflow.core.protobuf import saved_model_pb2

    path = pathlib.Path(folder, "saved_model.pb")
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for each in function, *function.node_def:
            for name in {"_XlaMustCompile", "_noinline"}.intersection(each.attr):
                del each.attr[name]
    path.write_bytes(saved.SerializeToString())


def replace_input(op: tf.Operation, tensor: tf.Tensor) -> None:
    """Changes the first input of an op in a graph that is still being traced."""
    wrapping.attribute(op, "_update_input")(0, tensor)


def is_compiled() -> bool:
    """Whether this thread is tracing a function for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None  # noqa: TID251


def is_saving() -> bool:
    """Whether this thread is tracing functions for a SavedModel."""
    from tensorflow.python.saved_model import save_context  # noqa: TID251

    return save_context.in_save_context()
