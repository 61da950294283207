"""Looks up rows of a table, which may be a variable. An id out of range gives zeros."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import packing
from weightbook.kernels import _dispatch, _layout, _variables
from weightbook.kernels._layout import Layout
from weightbook.kernels._xla import compilation, gather


def gather_rows(table: Any, ids: tf.Tensor) -> list[tf.Tensor]:
    return [zero_invalid_rows(*_take(table, ids))]


def gather_packed_rows(
    packed: Any, codebooks: tf.Tensor, ids: tf.Tensor, width: int, axis: int | None
) -> list[tf.Tensor]:
    data, valid = _take(packed, ids)
    count = _layout.shape_of(ids)[0]
    if axis == 0:
        codebooks = _take(codebooks, ids)[0]
    layout = {None: (1, 1, count * width), 0: (1, count, width), 1: (count, width, 1)}[axis]
    bits = packing.index_bits(codebooks.shape[-1])
    # The bits may hold an index past the last centroid, which then finds a zero.
    codebooks = tf.pad(codebooks, [[0, 0], [0, 2**bits - codebooks.shape[-1]]])
    rows = compilation.call(_decode, layout, data, codebooks, width=width, bits=bits)
    return [zero_invalid_rows(rows, valid)]


def zero_invalid_rows(rows: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    def select() -> tf.Tensor:
        return tf.where(valid[:, None], rows, tf.zeros([], rows.dtype))

    # On a CPU, selecting costs several times as much as the gather, so it is skipped when all the
    # ids are valid. On a GPU, that branch would make the device wait for the host.
    return select() if _dispatch.gpus() else tf.cond(tf.reduce_all(valid), lambda: rows, select)


def _take(table: Any, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows, with arbitrary values for an id out of range, and which ids are in range."""
    count = _variables.row_count(table)
    valid = (ids >= 0) & (ids < count)

    def rows() -> tf.Tensor:
        return tf.gather(table, tf.where(valid, ids, tf.zeros_like(ids)))

    def zeros() -> tf.Tensor:
        return tf.zeros([*_layout.shape_of(ids), table.shape[1]], table.dtype)

    # An empty table has no first row to read in place of the missing ones.
    if table.shape[0] is None:
        return tf.cond(count > 0, rows, zeros), valid
    return rows() if table.shape[0] else zeros(), valid


def _decode(
    data: tf.Tensor, codebooks: tf.Tensor, layout: Layout, width: int, bits: int
) -> tf.Tensor:
    """Unpacks rows of bytes into `width` indices each, and looks up their centroids."""
    # A group is the fewest indices that fill whole bytes, such as 8 indices of 3 bits in 3 bytes.
    # All groups are unpacked with the same shifts.
    group_size = 8 // math.gcd(bits, 8)
    groups, group_bytes = -(-width // group_size), group_size * bits // 8
    data = tf.pad(data, [[0, 0], [0, groups * group_bytes - data.shape[1]]])
    data = tf.cast(tf.reshape(data, [-1, group_bytes]), tf.int32)
    first_bits = np.arange(group_size, dtype=np.int32) * bits
    words = data
    if group_bytes > 1:  # An index may straddle bytes, so join all those that it touches.
        words = sum(
            tf.gather(data, np.minimum(first_bits // 8 + i, group_bytes - 1), axis=1) * 256**i
            for i in range(packing.span(bits))
        )
    indices = tf.bitwise.bitwise_and(tf.bitwise.right_shift(words, first_bits % 8), 2**bits - 1)
    indices = tf.reshape(indices, [-1, groups * group_size])[:, :width]
    return gather.look_up(indices, codebooks, layout)
