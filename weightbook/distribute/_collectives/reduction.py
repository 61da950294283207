"""Combines dense tensors over all replicas: the ops, their options and their arithmetic."""

import dataclasses
import enum
import functools
import math
import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops, rendezvous
from weightbook.distribute._collectives.rendezvous import Rendezvous, Request, shape_of

# Each public module that has `allreduce` also has these names.
__all__ = ["Adasum", "Average", "Compression", "Max", "Min", "Product", "Sum"]


class ReduceOp(enum.Enum):
    """How `allreduce` combines the replicas' values.

    >>> int(wb.distribute.allreduce(5, op=wb.distribute.Max))
    5
    """

    Average = "Average"
    Sum = "Sum"
    Min = "Min"
    Max = "Max"
    Product = "Product"
    Adasum = "Adasum"


Average, Sum, Min, Max, Product, Adasum = ReduceOp


class Compression(enum.Enum):
    """The type in which `allreduce` sends floats. `fp16` sends less, and rounds the values.

    >>> float(wb.distribute.allreduce(2049.0, compression=wb.distribute.Compression.fp16))
    2048.0
    """

    none = "none"
    fp16 = "fp16"

    def compress(self, tensor: Any) -> tuple[Any, tf.DType]:
        """The tensor as it would be sent, and what `decompress` needs."""
        is_halved = self is Compression.fp16 and tensor.dtype.is_floating
        return tf.cast(tensor, tf.float16) if is_halved else tensor, tensor.dtype

    def decompress(self, tensor: Any, ctx: tf.DType) -> Any:
        """Gives a compressed tensor its type back."""
        return tf.cast(tensor, ctx)


class UnsupportedError(ValueError, NotImplementedError):
    """Options that do not go together. Code written for Horovod catches NotImplementedError."""


# For each op, the function that combines a worker's replicas, and TensorFlow's name for it.
_MERGE_OPS = {
    Average: (tf.add, "Add"),
    Sum: (tf.add, "Add"),
    Min: (tf.minimum, "Min"),
    Max: (tf.maximum, "Max"),
    Product: (tf.multiply, "Mul"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `allreduce` that decide its result."""

    op: ReduceOp
    compression: Compression = Compression.none
    prescale_factor: float = 1.0
    postscale_factor: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.op, ReduceOp):
            names = ", ".join(op.name for op in ReduceOp)
            raise ValueError(f"op must be one of weightbook.distribute's {names}; got {self.op!r}.")
        if not isinstance(self.compression, Compression):
            raise ValueError(
                f"compression must be Compression.none or .fp16; got {self.compression!r}."
            )
        for name in "prescale_factor", "postscale_factor":
            if not isinstance(factor := getattr(self, name), numbers.Real):
                raise ValueError(f"{name} must be a Python number; got {factor!r}.")

    def __str__(self) -> str:
        factors = f"{float(self.prescale_factor):g}, {float(self.postscale_factor):g}"
        return f"{self.op.name}, {factors}, compression {self.compression.name}"


def reduce_tensors(
    world: World, tensors: list[tf.Tensor], options: Options, note: str = ""
) -> list[tf.Tensor]:
    """Combines each tensor over all replicas. Tensors of one type travel in one buffer.

    `note` is a part of the call's description, which must be the same on all replicas.
    """
    for tensor in tensors:
        _check_supported(world, tensor.dtype, options.op)
    sent = [options.compression.compress(tensor)[0] for tensor in tensors]
    shapes = [shape_of(x) for x in tensors]
    groups: dict[Any, list[int]] = {}
    for i, tensor in enumerate(sent):
        # Adasum weighs each tensor by its own norm, so there each needs a buffer of its own.
        groups.setdefault(i if options.op is Adasum else tensor.dtype, []).append(i)
    buffers = [
        scaled(_join([sent[i] for i in group]), options.prescale_factor)
        for group in groups.values()
    ]

    def carry_out(agreed: Rendezvous) -> list[list[tf.Tensor]]:
        by_buffer = zip(*agreed.payloads, strict=True)
        totals = [_reduce_buffer(world, agreed, list(copies), options) for copies in by_buffer]
        return [totals] * len(world.devices)

    dtypes = ", ".join(tensor.dtype.name for tensor in tensors)
    request = Request(f"allreduce({options}){note} of {dtypes}", shapes, buffers)
    totals, results = rendezvous.run(world, request, carry_out), list(tensors)
    for group, total in zip(groups.values(), totals, strict=True):
        for i, piece in zip(group, _split(total, [shapes[i] for i in group]), strict=True):
            results[i] = tf.cast(piece, tensors[i].dtype)
            results[i].set_shape(tensors[i].shape)
    return results


def mean(world: World, value: Any) -> tf.Tensor:
    return reduce_tensors(world, [tf.convert_to_tensor(value)], Options(Average))[0]


def scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    """`tensor * factor` in the tensor's type. Integers are rounded toward zero."""
    if factor == 1:
        return tensor
    # A 16-bit float cannot hold every factor, and an integer cannot hold a fraction.
    wide = tf.float32 if tensor.dtype in (tf.float16, tf.bfloat16, tf.float32) else tf.float64
    return tf.cast(tf.cast(tensor, wide) * float(factor), tensor.dtype)


def divided(tensor: Any, divisor: int) -> Any:
    """`tensor / divisor` in the tensor's type. Unlike `scaled`, it is exact for large integers.

    It also takes the other forms of a gradient, which are `tf.IndexedSlices` and None.
    """
    if tensor is None or divisor == 1:
        return tensor
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(divided(tensor.values, divisor), tensor.indices, tensor.dense_shape)
    if not tensor.dtype.is_integer:
        return tensor / divisor
    return tf.cast(tf.truncatediv(tf.cast(tensor, tf.int64), divisor), tensor.dtype)


def _check_supported(world: World, dtype: tf.DType, op: ReduceOp) -> None:
    if dtype in (tf.bool, tf.uint32, tf.uint64):
        raise ValueError(f"allreduce cannot combine {dtype.name}. Cast it to int64.")
    if op is Adasum and not dtype.is_floating:
        raise UnsupportedError(f"Adasum needs floats; got {dtype.name}. Cast them.")
    if op is Adasum and world.size & (world.size - 1):
        raise UnsupportedError(
            f"Adasum needs a power of two of replicas; there are {world.size}. Use Average."
        )


def _join(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat([tf.reshape(x, [-1]) for x in tensors], 0)


def _split(buffer: tf.Tensor, shapes: list[Any]) -> list[tf.Tensor]:
    if len(shapes) == 1:
        return [buffer]
    sizes = [tf.reduce_prod(s) if tf.is_tensor(s) else np.int64(math.prod(s)) for s in shapes]
    return list(map(tf.reshape, tf.split(buffer, sizes), shapes))


def _reduce_buffer(
    world: World, agreed: Rendezvous, copies: list[tf.Tensor], options: Options
) -> tf.Tensor:
    """Combines the buffers of this worker's replicas, and then the results of all workers."""
    if options.op is Adasum:
        total = _adasum(copies)
        if world.workers > 1:
            totals = tf.gather(collective_ops.gather(world, total), agreed.slots())
            total = _adasum(tf.unstack(totals, world.workers))
        return scaled(total, options.postscale_factor)
    merge, merge_op = _MERGE_OPS[options.op]
    divisor = world.size if options.op is Average else 1
    # The collective op can divide by the number of workers, which saves a pass over the values.
    final_op = "Div" if divisor > 1 and copies[0].dtype.is_floating else "Id"
    total = functools.reduce(merge, copies)
    total = collective_ops.reduce_across_workers(world, total, merge_op, final_op)
    divisor //= world.workers if final_op == "Div" else 1
    if options.postscale_factor == 1:
        return divided(total, divisor)
    return scaled(total, options.postscale_factor / divisor)


def _adasum(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Horovod's adaptive sum, in which orthogonal tensors add up and parallel ones average.

    Neighbours are combined in a tree. Each first loses half of the other's projection onto it.
    """

    def combine(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        dot = tf.reduce_sum(first * second)
        return sum(
            x * (1 - tf.math.divide_no_nan(dot, 2 * tf.reduce_sum(x * x))) for x in (first, second)
        )

    level = [tf.cast(tensor, tf.float64) for tensor in tensors]
    while len(level) > 1:
        level = list(map(combine, level[::2], level[1::2]))
    return tf.cast(level[0], tensors[0].dtype)
