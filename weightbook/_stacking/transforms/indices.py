"""The variable in which each replica keeps a weight's indices, packed in 64-bit words."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from weightbook import _transforms
from weightbook._codebooks import Spec
from weightbook.distribute._cluster.variables import replica_local_variable, scatter_in_replica
from weightbook.kernels._index_words import from_words, to_words, word_count
from weightbook.kernels._layout import index_dtype


class StoredIndices:
    """Reads and writes all of the indices, or those of some rows of an embedding.

    A row need not fill whole words. The fewest neighbouring rows that do are called a block.
    Inside a replica, a write changes only that replica's copy. The spare bytes of the last word
    may hold anything.
    """

    def __init__(self, spec: Spec, initial: Callable[[], tf.Tensor], name: str) -> None:
        self.dtype, self._shape = index_dtype(spec.clusters), spec.shape
        self._word_count = word_count(spec.size, self.dtype)
        row_size = math.prod(spec.shape[1:])
        self._rows_in_block = 8 // math.gcd(row_size * self.dtype.size, 8)
        self._words_in_block = word_count(self._rows_in_block * row_size, self.dtype)

        # Keras may put off creating a variable, so the first values come from a callable.
        @tf.init_scope()
        def first_words(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
            return to_words(initial())

        self.variable: keras.Variable = replica_local_variable(
            _transforms.OwnVariable, first_words, (self._word_count,), "int64", name
        )

    def read(self) -> tf.Tensor:
        return from_words(tf.convert_to_tensor(self.variable), self._shape, self.dtype)

    def are_not_zero(self, rows: tf.Tensor | None) -> tf.Tensor:
        if rows is None:
            return tf.cast(self.read(), tf.bool)
        rows = self._in_range(rows)
        words = tf.gather(self.variable.value, self._positions(rows))
        block_shape = [-1, self._rows_in_block, *self._shape[1:]]
        # TensorFlow would gather bytes on the CPU.
        blocks = tf.cast(tf.reshape(tf.bitcast(words, self.dtype), block_shape), tf.bool)
        return tf.gather(blocks, rows % self._rows_in_block, batch_dims=1)

    def write(self, indices: tf.Tensor) -> None:
        self.variable.assign(to_words(indices))

    def write_rows(
        self, rows: tf.Tensor, indices: tf.Tensor, search: Callable[[tf.Tensor], tf.Tensor]
    ) -> None:
        """Writes the blocks of these rows. `search` gives the indices of any other rows in them."""
        if (count := self._rows_in_block) > 1:
            rows = self._in_range(rows)
            neighbours = (rows - rows % count)[:, None] + tf.range(count, dtype=rows.dtype)
            indices = search(self._in_range(tf.reshape(neighbours, [-1])))
        words_shape = [-1, self._words_in_block, 8 // self.dtype.size]
        words = tf.bitcast(tf.reshape(indices, words_shape), tf.int64)
        positions = self._positions(tf.cast(rows, tf.int64))
        if count > 1:  # Where the last position is repeated, its word must be too.
            words = tf.gather(words, positions - positions[:, :1], batch_dims=1)
        scatter_in_replica(self.variable, positions, words)

    def _in_range(self, rows: tf.Tensor) -> tf.Tensor:
        """On a GPU, an id out of range is no error."""
        return tf.clip_by_value(tf.cast(rows, tf.int64), 0, self._shape[0] - 1)

    def _positions(self, rows: tf.Tensor) -> tf.Tensor:
        """The words of each row's block. A short last block repeats its last position."""
        first = rows // self._rows_in_block * self._words_in_block
        positions = first[:, None] + tf.range(self._words_in_block, dtype=tf.int64)
        has_short_block = self._shape[0] % self._rows_in_block
        return tf.minimum(positions, self._word_count - 1) if has_short_block else positions
