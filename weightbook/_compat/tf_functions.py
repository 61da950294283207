"""TensorFlow's private names for what happens while a `tf.function` is traced."""

from collections.abc import Sequence

import tensorflow as tf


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


def is_saving() -> bool:
    """Whether this thread is tracing functions for a SavedModel."""
    from tensorflow.python.saved_model import save_context  # noqa: TID251

    return save_context.in_save_context()
