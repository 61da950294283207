"""The public functions that look up rows of an embedding table, of floats or of packed indices."""

from typing import Any

import tensorflow as tf

from weightbook._base import packing
from weightbook.kernels import _dispatch, _layout, _variables
from weightbook.kernels._triton import jobs
from weightbook.kernels._xla import embedding as xla_embedding


@tf.autograph.experimental.do_not_convert
def embedding_gather(table: Any, ids: Any) -> tf.Tensor:
    """The rows of `table` at `ids`. An id out of range gives zeros, and has no gradient.

    >>> wb.kernels.embedding_gather([[1.0, 2.0], [3.0, 4.0]], [1, 7]).numpy().tolist()
    [[3.0, 4.0], [0.0, 0.0]]

    Args:
        table: A matrix of known width. A `tf.Variable` is not copied, and may have any
            number of rows. Its gradient is `tf.IndexedSlices`.
        ids: Integers, of any shape.

    Returns:
        Shape `[*ids.shape, width]`.
    """
    table, ids = _as_matrix(table, "table"), _layout.as_integers(ids, "ids")
    flat_ids = _as_vector(ids)

    def forward() -> tf.Tensor:
        return _dispatch.run(jobs.gather_rows, xla_embedding.gather_rows, table, flat_ids)[0]

    def backward(gradient: Any, variables: Any = None) -> Any:
        count = _variables.row_count(table)
        valid = (flat_ids >= 0) & (flat_ids < count)
        slices = tf.IndexedSlices(
            xla_embedding.zero_invalid_rows(tf.convert_to_tensor(gradient), valid),
            tf.where(valid, flat_ids, tf.zeros_like(flat_ids)),
            tf.stack([count, tf.constant(table.shape[1], tf.int64)]),
        )
        return slices if variables is None else (slices, [None] * len(variables))

    @tf.custom_gradient
    def gather(source: tf.Tensor) -> Any:  # `source` only says where the gradient goes.
        return forward(), backward

    if isinstance(table, tf.Variable):
        tf.gather(table, flat_ids[:0])  # Reading no rows is enough to make gradient tapes watch it.
        rows = gather(table.handle)
    else:
        rows = gather(table)
    return tf.reshape(rows, [*_layout.shape_of(ids), table.shape[1]])


def checked_gather(table: Any, ids: tf.Tensor) -> tf.Tensor:
    """Gathers as `tf.gather` does: an id out of range is an error on a CPU, and zeros on a GPU."""
    if _dispatch.uses_triton() and table.shape.rank == 2:
        return embedding_gather(table, ids)
    return tf.gather(table, ids)


@tf.autograph.experimental.do_not_convert
def packed_embedding_gather(
    packed: Any, centroids: Any, ids: Any, width: int, axis: int | None = None
) -> tf.Tensor:
    """The rows at `ids` of a table that stays packed. No gradient flows through the result.

    >>> packed = wb.kernels.pack_rows([[0, 1, 1], [1, 0, 1]], number_of_clusters=2)
    >>> wb.kernels.packed_embedding_gather(packed, [-0.5, 2.0], [1], width=3).numpy().tolist()
    [[2.0, -0.5, 2.0]]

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
    packed, ids = _as_matrix(packed, "packed"), _layout.as_integers(ids, "ids")
    if axis not in (None, 0, 1, -1, -2):
        raise ValueError(f"axis must be None, 0 for rows or 1 for columns; got {axis!r}.")
    axis, width = None if axis is None else axis % 2, int(width)
    channels = 1 if axis is None else (packed.shape[0], width)[axis]
    codebooks = _layout.as_codebooks(tf.convert_to_tensor(centroids), channels, axis)
    k = codebooks.shape[-1]
    row_bytes = packing.packed_size(width, packing.index_bits(k))
    if packed.dtype != tf.uint8 or packed.shape[1] != row_bytes:
        raise ValueError(
            f"With {width} indices into {k} centroids, packed must be uint8 with {row_bytes} "
            f"columns; got {packed.dtype.name} of shape {packed.shape}. Make it with pack_rows."
        )
    if axis == 0 and None in (packed.shape[0], codebooks.shape[0]):
        raise ValueError("With axis=0, packed and centroids need a known number of rows.")
    operands = packed, codebooks, _as_vector(ids)
    (rows,) = _dispatch.run(
        jobs.gather_packed_rows, xla_embedding.gather_packed_rows, *operands, width=width, axis=axis
    )
    return tf.reshape(rows, [*_layout.shape_of(ids), width])


def _as_matrix(table: Any, name: str) -> Any:
    # Converting a distributed variable picks the copy on this replica's device.
    if not isinstance(table, tf.Variable) or isinstance(table, tf.distribute.DistributedValues):
        table = tf.convert_to_tensor(table)
    if table.shape.rank != 2 or table.shape[1] is None:
        raise ValueError(
            f"{name} must be a matrix of known width; got shape {table.shape}. Reshape it."
        )
    return table


def _as_vector(ids: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(ids, [-1]), tf.int64)
