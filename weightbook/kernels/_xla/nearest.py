"""Finds each of N values' nearest centroid, with no temporary of size N x k.

In one dimension, the nearest centroid depends only on where a value falls among the midpoints of
the sorted centroids: the `bounds` of `boundaries.sorted_bounds`. Four searches find that place,
with identical results:

- `_search_by_selects` is a binary search made of `tf.where`, for small codebooks.
- `_CellTable` looks the place up, for one large codebook and many values.
- `_search_by_counting` is for small codebooks where nothing is compiled.
- `_search_by_gathers` is the ordinary binary search, for everything else.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.kernels import _layout
from weightbook.kernels._layout import Layout
from weightbook.kernels._xla import boundaries, channels, compilation
from weightbook.kernels._xla import gather as xla_gather

# Selects cost about 2k vector operations for each value, and beat any lookup up to this k.
_MAX_SELECT_CLUSTERS = 32
# Even in a larger codebook, the top levels of the search choose among few bounds, so use selects.
_SELECT_LEVELS = 4
# The number of cells. More would separate closer bounds, but the table is built in every call.
_CELLS = 2**16
# With more clusters than this, two bounds too often share a cell.
_MAX_CELL_CLUSTERS = 512
# Building the table is a search for each cell, so it pays only for several times as many values.
_MIN_CELL_VALUES = 4 * _CELLS
# The values in each block of an eager search. One temporary is then half a megabyte.
_BLOCK_SIZE = 2**17


def snap(values: tf.Tensor, codebooks: tf.Tensor, *grouping: Any, gather: bool) -> list[tf.Tensor]:
    """The indices of the nearest centroids and, with `gather`, those centroids."""
    compact, layout = channels.compacted(values)
    nearest: Any = _nearest_in_groups if grouping else _nearest
    results = [compilation.call(nearest, layout, compact, codebooks, *grouping)]
    # The gather is compiled apart. In one program, XLA would repeat the search for each result.
    if gather:
        look_up: Any = xla_gather.look_up_in_groups if grouping else xla_gather.look_up
        results.append(compilation.call(look_up, layout, *results, codebooks, *grouping))
    return [_layout.reshaped(result, layout) for result in results]


def _nearest_in_groups(
    values: tf.Tensor, codebooks: tf.Tensor, groups: tf.Tensor, scales: tf.Tensor, layout: Layout
) -> tf.Tensor:
    return _nearest(values / channels.along_channels(scales, layout), codebooks, layout, groups)


def _nearest(
    values: tf.Tensor, codebooks: tf.Tensor, layout: Layout, groups: tf.Tensor | None = None
) -> tf.Tensor:
    k = codebooks.shape[-1]
    values = tf.cast(values, compilation.working_dtype(values.dtype))
    order, bounds = boundaries.sorted_bounds(codebooks, values.dtype)
    dtype = _layout.index_dtype(k)
    if not compilation.is_compiled(layout):
        return _search_in_blocks(values, order, bounds, groups, layout, dtype)
    if k <= _MAX_SELECT_CLUSTERS:
        order, bounds = _by_channel(order, groups), _by_channel(bounds, groups)
        return tf.cast(_search_by_selects(values, order, bounds, layout), dtype)
    order, bounds = _materialized(order), _materialized(bounds)

    def by_gathers() -> tf.Tensor:
        indices = _search_by_gathers(values, order, bounds, groups, layout, _SELECT_LEVELS)
        return tf.cast(indices, dtype)

    is_large = groups is None and layout[1] == 1 and values.shape[0] >= _MIN_CELL_VALUES
    if is_large and k <= _MAX_CELL_CLUSTERS and values.dtype == tf.float32:
        cells = _CellTable(order[0], bounds[0])
        return tf.cond(cells.usable, lambda: tf.cast(cells.look_up(values), dtype), by_gathers)
    return by_gathers()


def _by_channel(table: tf.Tensor, groups: tf.Tensor | None) -> tf.Tensor:
    """From a table with a row for each codebook, one with a row for each channel."""
    return table if groups is None else tf.gather(table, groups)


def _materialized(table: tf.Tensor) -> tf.Tensor:
    """Makes XLA compute a small table once, and keep it in memory.

    XLA fuses elementwise work and gathers into the loop that reads their result, here
    the loop over all values, which is then ten times slower. It never fuses a scatter.
    """
    size = table.shape.num_elements()
    stored = tf.scatter_nd(tf.range(size)[:, None], tf.reshape(table, [size]), [size])
    return tf.reshape(stored, table.shape)


def _search_by_selects(
    values: tf.Tensor, order: tf.Tensor, bounds: tf.Tensor, layout: Layout
) -> tf.Tensor:
    """A binary search with no gather in it, which the CPU can therefore vectorise."""
    k = order.shape[-1]
    went_up = _comparisons(values, bounds, layout)
    # The last step turns a place in sorted order into an index. Several indices are packed into
    # each 32-bit word, so that selects need only find the word, and a shift finds the index in it.
    bits, per_word = (4, 8) if k <= 16 else (8, 4)
    fields = tf.reshape(tf.pad(order, [[0, 0], [0, -k % per_word]]), [layout[1], -1, per_word])
    words = tf.reduce_sum(tf.bitwise.left_shift(fields, tf.range(per_word) * bits), -1)
    word_levels = max(0, len(went_up) - (per_word - 1).bit_length())
    word = _select(_columns(words, layout), went_up[:word_levels])
    field = tf.bitwise.right_shift(word, _as_number(went_up[word_levels:], bits))
    return tf.broadcast_to(tf.bitwise.bitwise_and(field, 2**bits - 1), values.shape)


def _comparisons(values: tf.Tensor, bounds: tf.Tensor, layout: Layout) -> list[tf.Tensor]:
    """For each level of a binary search, from the top, whether each value is in the upper half."""
    k, columns = bounds.shape[-1], _columns(bounds, layout)
    went_up: list[tf.Tensor] = []
    for level in reversed(range((k - 1).bit_length())):
        middles = range(2**level - 1, k + 2**level - 1, 2 ** (level + 1))
        went_up.append(values > _select([columns[min(j, k - 1)] for j in middles], went_up))
    return went_up


def _columns(table: tf.Tensor, layout: Layout) -> list[tf.Tensor]:
    """The columns of a `[channels, n]` table, each shaped to broadcast against the values."""
    return tf.unstack(channels.along_channels(_materialized(tf.transpose(table)), layout))


def _select(options: list[tf.Tensor], went_up: list[tf.Tensor]) -> tf.Tensor:
    """For each value, the option that its comparisons lead to."""
    for up in reversed(went_up):
        pairs = [options[j : j + 2] for j in range(0, len(options), 2)]
        options = [tf.where(up, *pair[::-1]) if len(pair) == 2 else pair[0] for pair in pairs]
    return options[0]


def _as_number(went_up: list[tf.Tensor], unit: int) -> Any:
    """The number whose binary digits are these comparisons, times `unit`."""
    return sum(tf.where(up, unit << i, 0) for i, up in enumerate(reversed(went_up)))


def _search_by_gathers(
    values: tf.Tensor,
    order: tf.Tensor,
    bounds: tf.Tensor,
    groups: tf.Tensor | None,
    layout: Layout,
    select_levels: int = 0,
) -> tf.Tensor:
    """A binary search that gathers the next bound, after its first `select_levels` levels."""
    # Each value's place is one of the `remaining` from `place` on, in the flattened bounds.
    remaining = order.shape[-1]
    place = channels.starts(layout, remaining, groups)
    if select_levels:
        part = -(-remaining // 2**select_levels)
        ends = [min(end, remaining) - 1 for end in range(part, remaining + part, part)]
        top_bounds = _by_channel(tf.gather(bounds, ends, axis=1), groups)
        first = _as_number(_comparisons(values, top_bounds, layout), part)
        place += tf.minimum(first, remaining - part)
        remaining = part
    bounds = tf.reshape(bounds, [-1])
    while remaining > 1:
        step = remaining // 2
        # A product, because a select here becomes a branch that the CPU cannot predict.
        place += tf.cast(values > tf.gather(bounds, place + (step - 1)), tf.int32) * step
        remaining -= step
    return tf.broadcast_to(tf.gather(tf.reshape(order, [-1]), place), _layout.shape_of(values))


def _search_by_counting(
    values: tf.Tensor, order: tf.Tensor, bounds: tf.Tensor, groups: tf.Tensor, layout: Layout
) -> np.ndarray:
    """Counts the bounds below each value. NumPy does that five times faster than eager gathers."""
    columns = channels.along_channels(tf.transpose(_by_channel(bounds, groups)), layout).numpy()
    numbers, below = np.asarray(values), np.zeros(values.shape, np.uint8)
    for column in columns[:-1]:
        below += (numbers > column).view(np.uint8)
    starts = channels.starts(layout, len(columns), groups).numpy().astype(np.intp)
    return order.numpy().astype(np.uint8).take(below + starts)


def _search_in_blocks(
    values: tf.Tensor,
    order: tf.Tensor,
    bounds: tf.Tensor,
    groups: tf.Tensor | None,
    layout: Layout,
    dtype: tf.DType,
) -> tf.Tensor:
    """Without XLA, each step of the search makes temporaries. Going by blocks keeps them small."""
    size = values.shape.num_elements()
    if not tf.executing_eagerly() or size <= _BLOCK_SIZE:
        return tf.cast(_search_by_gathers(values, order, bounds, groups, layout), dtype)
    outer, channel_count, inner = layout
    groups = tf.range(channel_count) if groups is None else groups
    rows_are_channels = outer == 1 and channel_count > 1 and inner > 1
    rows = tf.reshape(values, [channel_count, inner]) if rows_are_channels else values
    step = max(1, _BLOCK_SIZE * rows.shape[0] // size)
    is_short = order.shape[-1] <= _MAX_SELECT_CLUSTERS
    search: Any = _search_by_counting if is_short else _search_by_gathers
    blocks = []
    for start in range(0, rows.shape[0], step):
        part = slice(start, start + step)
        if rows_are_channels:
            arguments = groups[part], (1, groups[part].shape[0], inner)
        else:
            arguments = groups, layout
        blocks.append(tf.cast(search(rows[part], order, bounds, *arguments), dtype))
    return tf.reshape(tf.concat(blocks, 0), values.shape)


class _CellTable:
    """Divides the range of one codebook's bounds into cells of equal width.

    If no cell holds two bounds, then a value's cell leaves only two candidates for its centroid,
    and one comparison decides between them. `usable` says whether that is so.
    """

    def __init__(self, order: tf.Tensor, bounds: tf.Tensor) -> None:
        self._order, self._bounds = order, bounds
        finite = tf.math.is_finite(bounds)
        largest = tf.reduce_max(tf.where(finite, tf.abs(bounds), 0.0))
        # The cells cover [-limit, limit], where the limit is the next power of two.
        exponent = tf.bitwise.bitwise_and(tf.bitcast(largest, tf.int32), 0x7F800000)
        self._limit = 2 * tf.bitcast(exponent, tf.float32)
        # Adding this rounds a number in that range to a whole cell and leaves the cell
        # in the low bits of the sum, which is quicker than converting a float to an integer.
        self._offset = self._limit * (1.5 * 2**24 / _CELLS)
        self._cell_of_bound = tf.where(finite, self._cell(bounds), _CELLS + 1)
        shares_cell = (self._cell_of_bound[1:] == self._cell_of_bound[:-1]) & finite[1:]
        # Nearer to the ends of float32's range, that arithmetic could overflow or underflow.
        in_range = (largest > 1e-30) & (largest < 1e30) & (bounds[0] > -np.inf)
        self.usable = in_range & ~tf.reduce_any(shares_cell)

    def look_up(self, values: tf.Tensor) -> tf.Tensor:
        bounds_below = _search_by_gathers(
            tf.range(_CELLS + 1),
            tf.range(self._order.shape[0])[None],
            self._cell_of_bound,
            None,
            (1, 1, _CELLS + 1),
        )
        # Both candidates share one word, which saves a gather for each value.
        pairs = self._order + tf.bitwise.left_shift(tf.roll(self._order, -1, 0), 16)
        next_bound = _materialized(tf.gather(self._bounds, bounds_below))
        candidates = _materialized(tf.gather(pairs, bounds_below))

        cell = self._cell(values)
        pair = tf.gather(candidates, cell)
        upper, lower = tf.bitwise.right_shift(pair, 16), tf.bitwise.bitwise_and(pair, 0xFFFF)
        return tf.where(values > tf.gather(next_bound, cell), upper, lower)

    def _cell(self, values: tf.Tensor) -> tf.Tensor:
        # Comparisons rather than a clip, so that NaN lands in the first cell.
        values = tf.where(values > -self._limit, values, -self._limit)
        values = tf.where(values < self._limit, values, self._limit)
        first = tf.bitcast(self._offset - self._limit, tf.int32)
        return tf.bitcast(values + self._offset, tf.int32) - first
