"""Runs a problem in JAX, for a machine that has a GPU and no TensorFlow.

JAX has the same custom call as TensorFlow, and gets the same PTX and grid.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from weightbook._base import packing
from weightbook.kernels import _backend
from weightbook.kernels._selfcheck.problems import Problem
from weightbook.kernels._triton import calls, jobs

NAME = f"JAX {jax.__version__}"

# Otherwise JAX takes most of the GPU's memory at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)  # Sizes and ids are 64-bit.


def gpus() -> tuple[_backend.Gpu, ...]:
    found = []
    for device in jax.devices():
        if device.platform == "gpu":
            numbers = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
            capability = (int(numbers[1]), int(numbers[2])) if numbers else None
            found.append(_backend.Gpu(device.device_kind, capability))
    return tuple(found)


def prepare(problem: Problem, backend: str) -> Callable[[], list[Any]]:
    """Puts the operands on the device, and gives a function that queues the problem there."""
    if backend == "triton":
        function = functools.partial(getattr(jobs, problem.job), _Launcher(), **problem.options)
    else:
        function = functools.partial(getattr(_XlaJobs, problem.job), **problem.options)
    operands = list(map(jax.device_put, problem.operands))
    return functools.partial(jax.jit(function).lower(*operands).compile(), *operands)


def prepare_copy(array: np.ndarray) -> Callable[[], list[Any]]:
    return functools.partial(jax.jit(lambda x: [x.copy()]), jax.device_put(array))


def wait(results: list[Any]) -> None:
    jax.block_until_ready(results)


class _Launcher(calls.Launcher):
    """For JAX's arrays."""

    def launch(self, call: calls.Call, *operands: Any) -> Sequence[Any]:
        from weightbook.kernels._triton import ptx  # It imports Triton.

        types = ptx.pointer_types(call, operands)
        kernel = ptx.compiled(call.kernel, types, _backend.architecture(gpus()))
        launch = jax.ffi.ffi_call(
            ptx.TARGET,
            [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in call.results],
            custom_call_api_version=2,
            legacy_backend_config=kernel.backend_config(call.grid),
        )
        return launch(np.array([*call.sizes, calls.END_OF_SIZES], np.int64), *operands)


class _XlaJobs:
    """The jobs as one would write them in JAX. They are only timed, so ties may go either way."""

    @staticmethod
    def snap(values: Any, codebooks: Any, *grouping: Any, gather: bool) -> list[Any]:
        if grouping:
            codebooks = codebooks[grouping[0]] * grouping[1][:, None]
        k = codebooks.shape[1]
        order = jnp.argsort(codebooks)
        ordered = jnp.take_along_axis(codebooks, order, 1)
        method = "compare_all" if k <= 32 else "scan_unrolled"
        search = jax.vmap(functools.partial(jnp.searchsorted, method=method), (0, 1), 1)
        places = search((ordered[:, 1:] + ordered[:, :-1]) / 2, values)
        (indices,) = _XlaJobs.gather_centroids(places, order.astype(packing.index_type(k)))
        return [indices, *_XlaJobs.gather_centroids(indices, codebooks)] if gather else [indices]

    @staticmethod
    def gather_centroids(indices: Any, codebooks: Any) -> list[Any]:
        return [
            jnp.take(codebooks.reshape(-1), _positions(indices, codebooks.shape[1]), mode="clip")
        ]

    @staticmethod
    def centroid_gradient(gradient: Any, indices: Any, k: int) -> list[Any]:
        positions, count = _positions(indices, k).reshape(-1), indices.shape[1] * k
        return [jax.ops.segment_sum(gradient.reshape(-1), positions, count).reshape(-1, k)]

    @staticmethod
    def centroid_gradient_in_groups(
        gradient: Any, indices: Any, groups: Any, scales: Any, count: int, k: int
    ) -> list[Any]:
        (sums,) = _XlaJobs.centroid_gradient(gradient, indices, k)
        return [jax.ops.segment_sum(sums * scales[:, None], groups, count)]

    @staticmethod
    def gather_rows(table: Any, ids: Any) -> list[Any]:
        return [jnp.take(table, ids, 0, mode="fill", fill_value=0)]

    @staticmethod
    def gather_packed_rows(
        packed: Any, codebooks: Any, ids: Any, width: int, axis: None
    ) -> list[Any]:
        """Handles only what is timed: one codebook, and indices that do not straddle bytes."""
        bits = packing.index_bits(codebooks.shape[1])
        (data,) = _XlaJobs.gather_rows(packed, ids)
        indices = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        return [jnp.take(codebooks[0], indices.reshape(len(ids), -1)[:, :width], mode="clip")]


def _positions(indices: Any, k: int) -> Any:
    return indices.astype(np.int32) + jnp.arange(indices.shape[1], dtype=np.int32)[:, None] * k
