"""Sums the gradients of the keys that repeat."""

import tensorflow as tf

# With fewer values than this, XLA does not repay its compilation.
MIN_COMPILED_SIZE = 2**17


def by_key(keys: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The keys in the order in which they first appear, and the sum of each one's rows."""
    keys, places = tf.unique(keys)

    def compiled() -> tf.Tensor:
        # XLA compiles for each shape, so the length is rounded up to one of four in an octave.
        length = tf.size(places)
        unit = 2 ** tf.cast(
            tf.math.log(tf.cast(length, tf.float32) / 4 + 1) / tf.math.log(2.0), tf.int32
        )
        spare = -length % unit
        padded = tf.pad(rows, [[0, spare], [0, 0]]), tf.pad(places, [[0, spare]])
        return _sum_into_as_many(*padded)[: tf.size(keys)]

    def plain() -> tf.Tensor:
        return tf.math.unsorted_segment_sum(rows, places, tf.size(keys))

    return keys, tf.cond(tf.size(rows) >= MIN_COMPILED_SIZE, compiled, plain)


@tf.function(jit_compile=True, autograph=False, reduce_retracing=True)
def _sum_into_as_many(rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """About twice as fast as TensorFlow's own op."""
    return tf.math.unsorted_segment_sum(rows, places, tf.shape(rows)[0])
