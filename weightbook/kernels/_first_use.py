"""Tries a job's Triton kernels on each GPU before a model depends on them.

A kernel is compiled anew for each type, k and shape of tile. So the trial takes the job's own
shapes, and shrinks them only as far as it then launches the very same kernels.
"""

import concurrent.futures
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import flags
from weightbook.kernels._triton import calls

Job = Callable[..., Sequence[Any]]
Specs = Sequence[tf.TensorSpec]

# A letter for each axis of each operand. After "<" comes the size that its integers stay below.
_OPERANDS = {
    "snap": ("oci", "gk", "c<g", "c"),
    "gather_centroids": ("oci<k", "ck"),
    "centroid_gradient": ("oci", "oci<k"),
    "centroid_gradient_in_groups": ("oci", "oci<k", "c<g", "c"),
    "gather_rows": ("rw", "n<r"),
    "gather_packed_rows": ("rw", "ck", "n<r"),
}
_UNKNOWN_SIZE = 19
# Enough values for several tiles, and few enough to take no time.
_ENOUGH_VALUES = 2**13

# By the kernels that a job launches.
_faults: dict[tuple[Any, ...], str | None] = {}


def fault(
    triton_job: Job, xla_job: Job, specs: Specs, options: dict[str, Any], jit: Callable[..., Job]
) -> str | None:
    """What is wrong with the kernels, worded to follow "because". `jit(specs)` launches them."""
    trial = _Trial(triton_job, specs, options)
    if (kernels := trial.kernels(trial.sizes)) not in _faults:
        trial.shrink()
        # A new thread is outside the caller's graph, device, strategy and gradient tapes.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            function = jit(trial.specs(trial.sizes))
            _faults[kernels] = thread.submit(trial.run, function, xla_job).result()
    return _faults[kernels]


class _Trial:
    def __init__(self, job: Job, specs: Specs, options: dict[str, Any]) -> None:
        self._job, self._specs, self._options = job, specs, options
        is_plain_search = job.__name__ == "snap" and len(specs) == 2  # It has no groups.
        operands = ("oci", "ck") if is_plain_search else _OPERANDS[job.__name__]
        self._shrinkable = "rn" if "rw" in operands else "oci"
        if options.get("axis") == 0:  # Each row has a codebook.
            operands = tuple(each.replace("c", "r") for each in operands)
        self._axes, _, self._limits = zip(*(each.partition("<") for each in operands), strict=True)
        self.sizes = dict.fromkeys("".join(self._axes), _UNKNOWN_SIZE)
        self.sizes |= {"k": options.get("k", 0), "g": options.get("count", 0)}
        for axes, spec in zip(self._axes, specs, strict=True):
            self.sizes |= {a: n for a, n in zip(axes, spec.shape, strict=True) if n is not None}

    def specs(self, sizes: dict[str, int]) -> list[tf.TensorSpec]:
        """A size that the job does not know stays unknown."""
        return [
            tf.TensorSpec([n and sizes[a] for a, n in zip(axes, x.shape, strict=True)], x.dtype)
            for axes, x in zip(self._axes, self._specs, strict=True)
        ]

    def kernels(self, sizes: dict[str, int]) -> tuple[Any, ...]:
        """Each kernel that the job launches for these sizes, with the types of its arrays."""
        self._job(launches := calls.Recorder(), *self.specs(sizes), **self._options)
        return tuple(
            (call.kernel, *(x.dtype.name for x in (*operands, *results)))
            for call, operands, results in launches
        )

    def shrink(self) -> None:
        axes, kernels = list(self._shrinkable), self.kernels(self.sizes)
        while axes and max(map(math.prod, self._shapes())) > _ENOUGH_VALUES:
            size = self.sizes[axis := max(axes, key=self.sizes.__getitem__)]
            halved = self.sizes | {axis: size // 8 * 4 + size % 4}  # As aligned as it was.
            if size >= 16 and self.kernels(halved) == kernels:
                self.sizes = halved
            else:
                axes.remove(axis)

    def run(self, function: Job, xla_job: Job) -> str | None:
        with tf.device("CPU:0"), flags.uncompiled():
            operands = list(map(tf.constant, self._operands()))
            expected = xla_job(*operands, **self._options)
        for gpu in tf.config.list_logical_devices("GPU"):
            subject = f"Triton's {self._job.__name__}"
            try:
                with tf.device(gpu.name):
                    results = [result.numpy() for result in function(*operands)]
            except tf.errors.OpError as error:
                cause = textwrap.shorten(error.message, 200)
                return f"{subject} does not run on {gpu.name} ({cause})"
            if not all(map(np.array_equal, results, expected)):
                return f"{subject} gives other results than XLA on {gpu.name}"
        return None

    def _shapes(self) -> list[list[int]]:
        return [[self.sizes[axis] for axis in axes] for axes in self._axes]

    def _operands(self) -> list[np.ndarray]:
        """Few bits make each sum and product exact, so the two versions must agree exactly."""
        rng, operands = np.random.default_rng(0), []
        for shape, limit, spec in zip(self._shapes(), self._limits, self._specs, strict=True):
            values: np.ndarray = rng.integers(self.sizes.get(limit, 256), size=shape)
            if spec.dtype.is_floating:
                is_scale = len(shape) == 1
                values = 2.0 ** (values % 3 - 1) if is_scale else (values - 128) / 32
            operands.append(values.astype(spec.dtype.as_numpy_dtype))
        return operands
