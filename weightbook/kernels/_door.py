"""Sends each job to Triton on a GPU, and to XLA elsewhere.

A graph does not know its device while it is traced. So in a process that has a GPU, a job
becomes a jitted function with both versions, of which XLA keeps the one for its device.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from weightbook._compat import tf_functions
from weightbook.kernels import _backend, _compile
from weightbook.kernels._triton import jobs

Job = Callable[..., Sequence[tf.Tensor]]

_FLOATS = {tf.float32, tf.float16, tf.bfloat16}
_INTEGERS = {tf.uint8, tf.uint16, tf.int32, tf.int64}

_portable = contextvars.ContextVar("portable", default=False)


class BareVariable:
    """A variable's resource without a `tf.Variable`, which strategies and exporters would find."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        """What `tf.gather` calls."""
        rows = tf.raw_ops.ResourceGather(resource=self.handle, indices=indices, dtype=self.dtype)
        rows.set_shape(indices.shape.concatenate(self.shape[1:]))
        return rows


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable | BareVariable)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Keeps PTX out of what is traced here, which is to run on other machines."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def cards() -> tuple[_backend.Card, ...]:
    return tuple(map(_card, tf.config.get_visible_devices("GPU")))


def run(job: Job, fallback: Job, *operands: Any, **options: Any) -> Sequence[tf.Tensor]:
    """Calls `job(host, *operands, **options)` or its twin `fallback(*operands, **options)`.

    An operand may be a `tf.Variable`. No gradient flows through the job.
    """
    if not (uses_triton() and _suits(job, operands)):
        return fallback(*operands, **options)
    specs = tuple((tf.TensorSpec(x.shape, x.dtype), is_variable(x)) for x in operands)
    # A variable goes by its handle. Once rows of it have been updated, each read is a copy.
    inputs = [x.handle if is_variable(x) else tf.stop_gradient(x) for x in operands]
    function = _traced(job, fallback, specs, _backend.setting() == "auto", **options)
    return function(*inputs)


def uses_triton() -> bool:
    setting = _backend.setting()
    if setting == "xla" or _portable.get() or _compile.is_uncompiled():
        return False
    if setting == "auto" and not cards():
        return False
    if tf_functions.is_saving():
        return False
    obstacle = _backend.obstacle(cards())
    if obstacle and setting == "triton":
        raise ValueError(f"The kernels' backend is set to triton, but {obstacle}. Set it to auto.")
    if obstacle:
        _warn_once(obstacle)
    return not obstacle


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"weightbook's kernels run in XLA, because {obstacle}. "
        f"{_backend.VARIABLE}=xla turns this warning off.",
        stacklevel=2,
    )


@functools.cache
def _card(device: tf.config.PhysicalDevice) -> _backend.Card:
    details = tf.config.experimental.get_device_details(device)
    return _backend.Card(details.get("device_name", device.name), details.get("compute_capability"))


def _suits(job: Job, operands: Sequence[Any]) -> bool:
    """Whether Triton has a kernel for these types, and there is anything to do."""
    first, second = operands[0].dtype, operands[1].dtype
    if any(0 in x.shape.as_list() for x in operands):
        return False
    if job is jobs.snap:
        return {first, second} <= _FLOATS
    if job is jobs.centroid_gradient:
        return first in {*_FLOATS, tf.float64, tf.int32, tf.int64} and second in _INTEGERS
    return {first, second} <= {*_FLOATS, tf.float64, *_INTEGERS}


@functools.lru_cache(maxsize=1024)
def _traced(
    job: Job,
    fallback: Job,
    specs: tuple[tuple[tf.TensorSpec, bool], ...],
    anywhere: bool,
    **options: Any,
) -> Job:
    from weightbook.kernels import _custom_call  # It imports Triton.

    def both(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        operands = [
            tf.raw_ops.ReadVariableOp(resource=x, dtype=spec.dtype) if by_handle else x
            for x, (spec, by_handle) in zip(inputs, specs, strict=True)
        ]
        for operand, (spec, _) in zip(operands, specs, strict=True):
            operand.set_shape(spec.shape)
        triton = functools.partial(job, _custom_call.Host(anywhere), *operands, **options)
        if not anywhere:
            return list(triton())
        return tf.cond(
            _custom_call.is_cuda(),
            lambda: list(triton()),
            lambda: list(fallback(*operands, **options)),
        )

    both.__name__ = job.__name__
    handle = tf.TensorSpec([], tf.resource)
    with tf.init_scope(), tf.device(None):
        function = tf.function(both, jit_compile=True, autograph=False)
        return function.get_concrete_function(*(handle if v else spec for spec, v in specs))
