"""Runs a problem through the functions that a model calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from weightbook import kernels
from weightbook.kernels import _backend, _dispatch
from weightbook.kernels._codebook_tensors import Codebooks
from weightbook.kernels._selfcheck.problems import Problem

NAME = f"TensorFlow {tf.__version__}"
gpus = _dispatch.gpus


def prepare(problem: Problem, backend: str) -> Callable[[], list[Any]]:
    """Puts the operands on the device, and gives a function that queues the problem there."""
    before = _backend.setting()
    kernels.set_backend(backend)
    try:
        # On a GPU, Keras compiles a whole step. On a CPU it leaves that to the kernels.
        jit_compile = bool(gpus()) or None
        return _with_operands(functools.partial(solve, problem), problem.operands, jit_compile)
    finally:
        kernels.set_backend(before)


def prepare_copy(array: Any) -> Callable[[], list[Any]]:
    return _with_operands(lambda x: [tf.raw_ops.DeepCopy(x=x)], [array], None)


def wait(results: list[Any]) -> None:
    tf.test.experimental.sync_devices()


def solve(problem: Problem, *operands: tf.Tensor) -> list[tf.Tensor]:
    options = problem.options
    match problem.job:
        case "snap":
            values, centroids, *grouping = operands
            codebooks = Codebooks(centroids, 1, *grouping)
            return [*codebooks.snap(values)] if options["gather"] else [codebooks.nearest(values)]
        case "gather_centroids":
            return [kernels.gather_centroids(*operands, axis=1)]
        case "centroid_gradient":
            return [kernels.centroid_gradient(*operands, options["k"], axis=1)]
        case "centroid_gradient_in_groups":
            gradient, indices, groups, scales = operands
            centroids = tf.zeros([options["count"], options["k"]])
            grouped = Codebooks(centroids, 1, groups, scales)
            return [grouped.gradient(gradient, indices)]
        case "gather_rows":
            return [kernels.embedding_gather(*operands)]
    packed, table, ids = operands
    centroids = tf.reshape(table, [-1]) if options["axis"] is None else table
    return [kernels.packed_embedding_gather(packed, centroids, ids, **options)]


def _with_operands(
    function: Callable[..., list[Any]], arrays: Sequence[Any], jit_compile: bool | None
) -> Callable[[], list[Any]]:
    tensors = [tf.identity(array) for array in arrays]
    traced = tf.function(lambda *xs: function(*xs), jit_compile=jit_compile, autograph=False)
    return functools.partial(traced.get_concrete_function(*tensors), *tensors)
