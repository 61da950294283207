"""Rows of a table by their ids, from floats or from packed indices."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import _codebooks
from weightbook.kernels import _compile, _door, _gather, _layout
from weightbook.kernels._layout import Layout
from weightbook.kernels._triton import jobs


@tf.autograph.experimental.do_not_convert
def embedding_gather(table: Any, ids: Any) -> tf.Tensor:
    """The rows of `table` at `ids`. An id out of range gives zeros, and has no gradient.

    Args:
        table: A matrix of known width. A `tf.Variable` is not copied, and may have any
            number of rows. Its gradient is `tf.IndexedSlices`.
        ids: Integers, of any shape.

    Returns:
        Shape `[*ids.shape, width]`.
    """
    table, ids = _as_matrix(table, "table"), _gather.as_integers(ids, "ids")
    flat = _as_vector(ids)

    @tf.custom_gradient
    def gather(source: tf.Tensor) -> Any:
        def backward(gradient: Any, variables: Any = None) -> Any:
            count = _row_count(table)
            valid = (flat >= 0) & (flat < count)
            slices = tf.IndexedSlices(
                _zeroed(tf.convert_to_tensor(gradient), valid),
                tf.where(valid, flat, tf.zeros_like(flat)),
                tf.stack([count, tf.constant(table.shape[1], tf.int64)]),
            )
            return slices if variables is None else (slices, [None] * len(variables))

        return _door.run(jobs.gather_rows, _xla_rows, table, flat)[0], backward

    if isinstance(table, _door.BareVariable):  # No tape can watch it.
        rows = _door.run(jobs.gather_rows, _xla_rows, table, flat)[0]
    elif isinstance(table, tf.Variable):
        tf.gather(table, flat[:0])  # Makes gradient tapes watch it.
        rows = gather(table.handle)
    else:
        rows = gather(table)
    return tf.reshape(rows, [*_layout.shape_of(ids), table.shape[1]])


def checked_gather(table: Any, ids: tf.Tensor) -> tf.Tensor:
    """`embedding_gather` on a GPU. Elsewhere `tf.gather`, for which a bad id is an error."""
    if _door.uses_triton() and table.shape.rank == 2:
        return embedding_gather(table, ids)
    return tf.gather(table, ids)


@tf.autograph.experimental.do_not_convert
def packed_embedding_gather(
    packed: Any, centroids: Any, ids: Any, width: int, axis: int | None = None
) -> tf.Tensor:
    """The rows at `ids` of a table that stays packed. No gradient flows through the result.

    An id out of range gives zeros, and so does an index past its codebook.

    Args:
        packed: The table's indices, as `pack_rows` gives them.
        centroids: Shape `[k]`, `[rows, k]` with `axis=0`, or `[width, k]` with `axis=1`.
        ids: Integers, of any shape.
        width: The number of values in a row.
        axis: The axis of the table along which each channel has its own centroids.

    Returns:
        Shape `[*ids.shape, width]`, in the type of `centroids`.
    """
    packed, ids = _as_matrix(packed, "packed"), _gather.as_integers(ids, "ids")
    if axis not in (None, 0, 1, -1, -2):
        raise ValueError(f"axis must be None, 0 for rows or 1 for columns; got {axis!r}.")
    axis, width = None if axis is None else axis % 2, int(width)
    channels = 1 if axis is None else (packed.shape[0], width)[axis]
    table = _layout.as_table(tf.convert_to_tensor(centroids), (1, channels, 1), axis)
    k = table.shape[-1]
    row_bytes = _codebooks.packed_size(width, _codebooks.index_bits(k))
    if packed.dtype != tf.uint8 or packed.shape[1] != row_bytes:
        raise ValueError(
            f"With {width} indices into {k} centroids, packed must be uint8 with {row_bytes} "
            f"columns; got {packed.dtype.name} of shape {packed.shape}. Make it with pack_rows."
        )
    if axis == 0 and None in (packed.shape[0], table.shape[0]):
        raise ValueError("With axis=0, packed and centroids need a known number of rows.")
    operands = packed, table, _as_vector(ids)
    (rows,) = _door.run(
        jobs.gather_packed_rows, _xla_packed_rows, *operands, width=width, axis=axis
    )
    return tf.reshape(rows, [*_layout.shape_of(ids), width])


def _as_matrix(table: Any, name: str) -> Any:
    if not _door.is_variable(table) or isinstance(table, tf.distribute.DistributedValues):
        table = tf.convert_to_tensor(table)
    if table.shape.rank != 2 or table.shape[1] is None:
        raise ValueError(
            f"{name} must be a matrix of known width; got shape {table.shape}. Reshape it."
        )
    return table


def _as_vector(ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(ids, [-1]), tf.int64)


def _row_count(table: Any) -> tf.Tensor:
    if table.shape[0] is not None:
        return tf.constant(table.shape[0], tf.int64)
    if _door.is_variable(table):  # tf.shape would copy it.
        return tf.raw_ops.VariableShape(input=table.handle, out_type=tf.int64)[0]
    return tf.shape(table, tf.int64)[0]


def _zeroed(rows: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    def select() -> tf.Tensor:
        return tf.where(valid[:, None], rows, tf.zeros([], rows.dtype))

    # On a CPU selecting costs several times the gather. On a GPU a branch waits for the host.
    return select() if _door.cards() else tf.cond(tf.reduce_all(valid), lambda: rows, select)


def _take(table: Any, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows, with any values for an id out of range, and which ids are in range."""
    count = _row_count(table)
    valid = (ids >= 0) & (ids < count)

    def gather() -> tf.Tensor:
        return tf.gather(table, tf.where(valid, ids, tf.zeros_like(ids)))

    def zeros() -> tf.Tensor:
        return tf.zeros([*_layout.shape_of(ids), table.shape[1]], table.dtype)

    if table.shape[0] is None:
        return tf.cond(count > 0, gather, zeros), valid
    return gather() if table.shape[0] else zeros(), valid


def _xla_rows(table: Any, ids: tf.Tensor) -> list[tf.Tensor]:
    return [_zeroed(*_take(table, ids))]


def _xla_packed_rows(
    packed: Any, table: tf.Tensor, ids: tf.Tensor, width: int, axis: int | None
) -> list[tf.Tensor]:
    data, valid = _take(packed, ids)
    count = _layout.shape_of(ids)[0]
    if axis == 0:
        table = _take(table, ids)[0]
    layout = {None: (1, 1, count * width), 0: (1, count, width), 1: (count, width, 1)}[axis]
    bits = _codebooks.index_bits(table.shape[-1])
    # A centroid for every index that the bits can hold.
    table = tf.pad(table, [[0, 0], [0, 2**bits - table.shape[-1]]])
    rows = _compile.launch(_decode, layout, data, table, width=width, bits=bits)
    return [_zeroed(rows, valid)]


def _decode(data: tf.Tensor, table: tf.Tensor, layout: Layout, width: int, bits: int) -> tf.Tensor:
    # The pattern of bits repeats after this many indices, and so after whole bytes.
    period = 8 // math.gcd(bits, 8)
    periods, size = -(-width // period), period * bits // 8
    data = tf.pad(data, [[0, 0], [0, periods * size - data.shape[1]]])
    data = tf.cast(tf.reshape(data, [-1, size]), tf.int32)
    starts = np.arange(period, dtype=np.int32) * bits
    words = data if size == 1 else 0
    for i in range(_codebooks.span(bits) if size > 1 else 0):
        words += tf.gather(data, np.minimum(starts // 8 + i, size - 1), axis=1) * 256**i
    indices = tf.bitwise.bitwise_and(tf.bitwise.right_shift(words, starts % 8), 2**bits - 1)
    indices = tf.reshape(indices, [-1, periods * period])[:, :width]
    return tf.gather(tf.reshape(table, [-1]), _layout.table_positions(indices, layout, 2**bits))
