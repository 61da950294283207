"""Compiles a function with XLA, even inside a model that is not compiled, where that pays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from weightbook._base import flags
from weightbook.kernels._layout import Layout

# Each new size costs XLA a few tenths of a second, more than fusing a smaller tensor wins back.
_MIN_COMPILED_SIZE = 2**14


def call(function: Callable[..., Any], layout: Layout, *tensors: tf.Tensor, **options: Any) -> Any:
    """Calls `function(*tensors, layout, **options)`, hidden from gradient tapes.

    Reshape large tensors before the call. That is free outside XLA, while inside
    it can cost a copy.
    """
    # A watched input would make TensorFlow build a second version that keeps its temporaries.
    inputs = [tf.stop_gradient(t) if t.dtype.is_floating else t for t in tensors]
    if not _is_traced(layout):
        return function(*inputs, layout, **options)
    specs = tuple(tf.TensorSpec(t.shape, t.dtype) for t in inputs)
    return _traced(function, layout, specs, **options)(*inputs)


def is_compiled(layout: Layout) -> bool:
    """Whether `call` has XLA compile the function for a tensor of this layout."""
    return _is_traced(layout) and math.prod(layout) >= _MIN_COMPILED_SIZE


def working_dtype(dtype: tf.DType) -> tf.DType:
    """The type that comparisons and sums run in: half floats are too coarse for either."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def _is_traced(layout: Layout) -> bool:
    return not flags.uncompiled.is_set() and all(isinstance(size, int) for size in layout)


# The bound keeps a program that meets ever new shapes from holding all their graphs.
@functools.lru_cache(maxsize=1024)
def _traced(
    function: Callable[..., Any], layout: Layout, specs: tuple[tf.TensorSpec, ...], **options: Any
) -> Callable[..., Any]:
    def run(*tensors: tf.Tensor) -> Any:
        return function(*tensors, layout, **options)

    run.__name__ = function.__name__.lstrip("_")
    # None rather than False, which would forbid compiling it as part of a larger function.
    traced = tf.function(run, jit_compile=is_compiled(layout) or None, autograph=False)
    with tf.init_scope():
        return traced.get_concrete_function(*specs)
