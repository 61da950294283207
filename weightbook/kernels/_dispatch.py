"""Runs each job in Triton on a GPU, and in XLA elsewhere.

A job is one operation, such as `gather_centroids`. It has a Triton version in `_triton.jobs` and
an XLA version in `_xla`. A graph does not know its device while it is traced. So in a process
that has a GPU, a job becomes a jitted function that holds both versions, and XLA keeps the right
one when it compiles that function for a device.
"""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from weightbook._base import flags
from weightbook._compat import tf_functions
from weightbook.kernels import _backend, _first_use
from weightbook.kernels._first_use import Job, Specs
from weightbook.kernels._triton import calls, jobs, tile_sizes

_FLOATS = {tf.float32, tf.float16, tf.bfloat16}
_INTEGERS = {tf.uint8, tf.uint16, tf.int32, tf.int64}

_has_warned = threading.Event()


class _Request(NamedTuple):
    """All that a traced job depends on, apart from its operands."""

    triton_job: Job
    xla_job: Job
    options: tuple[tuple[str, Any], ...]
    architecture: int
    setting: str
    tile_sizes: tile_sizes.TileSizes


def run(triton_job: Job, xla_job: Job, *operands: Any, **options: Any) -> Sequence[tf.Tensor]:
    """Calls `triton_job(launcher, *operands, **options)` or `xla_job(*operands, **options)`.

    An operand may be a variable. No gradient flows through the Triton version.
    """
    if not uses_triton():
        return xla_job(*operands, **options)
    # A jitted function can read a variable only on its own device, so the job goes to the variable.
    home = next((x.handle.device for x in operands if isinstance(x, tf.Variable)), "")
    with tf.device(home) if home else contextlib.nullcontext():
        on_host = tf.DeviceSpec.from_string(home).device_type == "CPU"
        if on_host or not _triton_accepts(triton_job, operands):
            return xla_job(*operands, **options)
        target = _backend.architecture(gpus()), _backend.setting(), tile_sizes.current()
        request = _Request(triton_job, xla_job, tuple(options.items()), *target)
        specs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in operands)
        function = _jitted(request, specs, tuple(isinstance(x, tf.Variable) for x in operands))
        if function is None:
            return xla_job(*operands, **options)
        # A variable is passed as its handle. Once it has had a sparse update, TensorFlow copies the
        # whole variable for each read outside the jitted function.
        inputs = [x.handle if isinstance(x, tf.Variable) else tf.stop_gradient(x) for x in operands]
        return function(*inputs)


def uses_triton() -> bool:
    """Whether a job that is called now gets a Triton version. Warns if a GPU must do without."""
    setting = _backend.setting()
    if setting == "xla" or flags.portable.is_set() or flags.uncompiled.is_set():
        return False
    if setting == "auto" and not gpus():
        return False
    if tf_functions.is_saving():  # A SavedModel must run on machines without this GPU.
        return False
    if reason := _backend.why_triton_cannot_run(gpus()):
        _fall_back(reason)
    return not reason


def gpus() -> tuple[_backend.Gpu, ...]:
    return tuple(map(_describe_gpu, tf.config.get_visible_devices("GPU")))


@functools.cache
def _describe_gpu(device: tf.config.PhysicalDevice) -> _backend.Gpu:
    details = tf.config.experimental.get_device_details(device)
    return _backend.Gpu(details.get("device_name", device.name), details.get("compute_capability"))


def _fall_back(reason: str) -> None:
    """Says why XLA runs in Triton's place. Only the first reason is given, and only once."""
    if _backend.setting() == "triton":
        raise ValueError(f"The kernels' backend is set to triton, but {reason}. Set it to auto.")
    if not _has_warned.is_set():
        _has_warned.set()
        warnings.warn(
            f"weightbook's kernels run in XLA, because {reason}. "
            f"{_backend.ENVIRONMENT_VARIABLE}=xla turns this warning off.",
            stacklevel=2,
        )


def _triton_accepts(job: Job, operands: Sequence[Any]) -> bool:
    """Whether Triton has a kernel for these types, and no operand is known to be empty."""
    first, second = operands[0].dtype, operands[1].dtype
    if any(0 in x.shape.as_list() for x in operands):
        return False
    if job is jobs.snap:
        return {first, second} <= _FLOATS
    if job is jobs.centroid_gradient:
        return first in {*_FLOATS, tf.float64, tf.int32, tf.int64} and second in _INTEGERS
    return {first, second} <= {*_FLOATS, tf.float64, *_INTEGERS}


# The bound keeps a program that meets ever new shapes from holding all their graphs.
@functools.lru_cache(maxsize=1024)
def _jitted(request: _Request, specs: Specs, are_handles: tuple[bool, ...]) -> Job | None:
    """Traces a job, or gives None if Triton cannot compile it, or it fails its trial."""
    triton_job, xla_job, options, _, setting, _ = request
    trace = functools.partial(_trace, request)
    try:
        # The setting "triton" gets the kernels as they are, which is how the command checks them.
        is_tried = setting == "auto"
        fault = is_tried and _first_use.fault(triton_job, xla_job, specs, dict(options), trace)
        if not fault:
            return trace(specs, are_handles)
    except calls.CompileError as error:
        fault = str(error)
    _fall_back(fault)
    return None


def _trace(request: _Request, specs: Specs, are_handles: Sequence[bool] = ()) -> Job:
    from weightbook.kernels._triton import custom_call  # It imports Triton.

    options, allow_cpu = dict(request.options), request.setting == "auto"
    launcher = custom_call.Launcher(request.architecture, allow_cpu)

    def job(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        operands = [
            x if x.dtype == spec.dtype else tf.raw_ops.ReadVariableOp(resource=x, dtype=spec.dtype)
            for x, spec in zip(inputs, specs, strict=True)
        ]
        for operand, spec in zip(operands, specs, strict=True):
            operand.set_shape(spec.shape)

        def in_triton() -> list[tf.Tensor]:
            return list(request.triton_job(launcher, *operands, **options))

        def in_xla() -> list[tf.Tensor]:
            return list(request.xla_job(*operands, **options))

        return tf.cond(custom_call.is_cuda(), in_triton, in_xla) if allow_cpu else in_triton()

    job.__name__ = request.triton_job.__name__
    handle = tf.TensorSpec([], tf.resource)
    # The function is cached, so it must belong neither to the caller's graph nor to its device.
    with tf.init_scope(), tf.device(None):
        function = tf.function(job, jit_compile=True, autograph=False)
        pairs = itertools.zip_longest(specs, are_handles)
        return function.get_concrete_function(*(handle if is_one else x for x, is_one in pairs))
