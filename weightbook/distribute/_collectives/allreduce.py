"""The public collectives that combine the replicas' values, with Horovod's gradients."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster import steps
from weightbook.distribute._cluster.world import World, current_world
from weightbook.distribute._collectives import reduction
from weightbook.distribute._collectives.collective_ops import as_tensor
from weightbook.distribute._collectives.reduction import (
    Average,
    Compression,
    Options,
    ReduceOp,
    Sum,
    UnsupportedError,
)
from weightbook.distribute._collectives.rows import gather_rows
from weightbook.distribute._collectives.transfer import grouped_allgather


@tf.autograph.experimental.do_not_convert
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compression = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> Any:
    """Combines the replicas' tensors. Its gradient is the same allreduce.

    >>> gradient = tf.constant([2.0, 4.0])
    >>> total = wb.distribute.allreduce(gradient, op=wb.distribute.Sum, postscale_factor=0.5)
    >>> total.numpy().tolist()  # It would be [2.0, 4.0] on two replicas.
    [1.0, 2.0]

    The steps are: compress, prescale, reduce, postscale, decompress.

    Args:
        tensor: Of one shape and type on every replica. Integers are rounded toward zero.
            `tf.IndexedSlices` are gathered, and take only Sum or Average, with no factors.
        average: Deprecated. True means `op=Average`, and False `op=Sum`.
        device_dense: The device for the result, if that is a tensor.
        device_sparse: The device for the result, if that is `tf.IndexedSlices`.
        compression: `Compression.fp16` sends floats as float16.
        op: Average (the default), Sum, Min, Max, Product or Adasum.
        prescale_factor: Multiplies each replica's tensor first.
        postscale_factor: Multiplies the result.
        name: A name scope. Collectives are matched by their order, not by name.
    """
    options = Options(chosen_op(op, average), compression, prescale_factor, postscale_factor)
    return _allreduce_all([tensor], options, device_dense, device_sparse, name)[0]


@tf.autograph.experimental.do_not_convert
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compression = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each tensor. All tensors of one type travel in one message, which is faster.

    >>> with tf.GradientTape() as tape:
    ...     loss = tf.reduce_mean(model(x) ** 2)
    >>> gradients = wb.distribute.grouped_allreduce(tape.gradient(loss, model.trainable_weights))
    >>> [tuple(gradient.shape) for gradient in gradients]
    [(8, 16), (16,), (16, 4), (4,)]

    None, the gradient of an unused variable, stays in its place. It must be there on every replica.
    """
    options = Options(chosen_op(op, average), compression, prescale_factor, postscale_factor)
    return _allreduce_all(list(tensors), options, device_dense, device_sparse, name)


@tf.autograph.experimental.do_not_convert
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compression = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    *,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This replica's share of the rows of `allreduce`, with the op Sum or Average.

    >>> share = wb.distribute.reducescatter([1.0, 2.0, 3.0], op=wb.distribute.Sum)
    >>> share.numpy().tolist()  # Two replicas would get [2.0, 4.0] and [6.0].
    [1.0, 2.0, 3.0]

    If the rows do not divide evenly, the first ranks get one more.
    """
    world, options = current_world(), Options(op, compression, prescale_factor, postscale_factor)
    if op not in (Sum, Average):
        raise UnsupportedError(f"reducescatter takes Sum or Average; got {op.name}. Use allreduce.")
    rank = world.rank

    @tf.custom_gradient
    def scatter(x: tf.Tensor) -> Any:
        def backward(gradient: Any) -> tf.Tensor:
            factor = prescale_factor * postscale_factor * (world.size if op is Sum else 1)
            scaled = reduction.scaled(tf.convert_to_tensor(gradient), factor)
            return gather_rows(world, scaled)[0]

        (whole,) = reduction.reduce_tensors(world, [x], options)
        length = tf.shape(x)[0] if x.shape[0] is None else x.shape[0]
        start, end = (
            length // world.size * r + _minimum(r, length % world.size) for r in (rank, rank + 1)
        )
        return whole[start:end], steps.exact_in_a_step(backward, 1 / world.size)

    with tf.name_scope(name or "reducescatter"):
        share = scatter(as_tensor(tensor, "reducescatter", needs_rows=True))
        return _on_device(device_dense, share)


def chosen_op(op: ReduceOp | None, average: bool | None) -> ReduceOp:
    """The op that `op` or the deprecated `average` asks for."""
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("Both op and average are given. Pass op alone.")
    if not isinstance(average, bool | np.bool_):
        raise ValueError(f"average must be True or False; got {average!r}. Pass an op as op=.")
    warnings.warn("average is deprecated. Pass op=Average or op=Sum.", DeprecationWarning, 4)
    return Average if average else Sum


def _minimum(first: int, second: Any) -> Any:
    """A Python number if both are, so that a shape that is known while tracing stays known."""
    return tf.minimum(first, second) if tf.is_tensor(second) else min(first, second)


def _on_device(device: str, tensor: tf.Tensor) -> tf.Tensor:
    if not device:
        return tensor
    with tf.device(device):
        return tf.identity(tensor)


def _allreduce_all(
    values: list[Any], options: Options, device_dense: str, device_sparse: str, name: str | None
) -> list[Any]:
    world = current_world()
    sparse = [x for x in values if isinstance(x, tf.IndexedSlices)]
    dense = [x for x in values if x is not None and not isinstance(x, tf.IndexedSlices)]
    # Otherwise tensors of one shape could be combined although they are from different places.
    nones = [i for i, value in enumerate(values) if value is None]
    places = [i for i, value in enumerate(values) if isinstance(value, tf.IndexedSlices)]
    note = (f" with None at {nones}" if nones else "") + (f" sparse at {places}" if places else "")

    @tf.custom_gradient
    def reduce(*tensors: tf.Tensor) -> Any:
        def backward(*gradients: Any) -> list[Any]:
            # An unused result has no gradient here, but the other replicas still wait for one.
            pairs = zip(gradients, tensors, strict=True)
            given = [tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in pairs]
            return reduce(*given)

        totals = reduction.reduce_tensors(world, list(tensors), options, note)
        return totals, steps.exact_in_a_step(backward)

    with tf.name_scope(name or "allreduce"):
        if dense:
            reduced = iter(reduce(*(as_tensor(x, "allreduce") for x in dense)))
        elif nones or len(sparse) > 1:
            reduction.reduce_tensors(world, [], options, note)  # It only compares the places.
        joined = iter(_allreduce_slices(world, sparse, options, device_sparse))

        def result_for(value: Any) -> Any:
            if isinstance(value, tf.IndexedSlices):
                return next(joined)
            return None if value is None else _on_device(device_dense, next(reduced))

        return list(map(result_for, values))


def _allreduce_slices(
    world: World, sparse: list[tf.IndexedSlices], options: Options, device: str
) -> list[tf.IndexedSlices]:
    """Joins the replicas' slices. Slices with the same index add up wherever they are used."""
    is_scaled = options.prescale_factor != 1 or options.postscale_factor != 1
    if sparse and (options.op not in (Sum, Average) or is_scaled):
        raise UnsupportedError(
            f"IndexedSlices take only Sum or Average, with no factors; got {options}. "
            "Make them dense with tf.convert_to_tensor."
        )
    joined = grouped_allgather([part for x in sparse for part in (x.values, x.indices)])
    divisor = world.size if options.op is Average else 1
    return [
        tf.IndexedSlices(
            _on_device(device, reduction.divided(values, divisor)),
            _on_device(device, indices),
            slices.dense_shape,
        )
        for slices, values, indices in zip(sparse, joined[::2], joined[1::2], strict=True)
    ]
