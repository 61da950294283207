"""Finds the values of a weight to keep. Each function takes their magnitudes, and gives a mask."""

import math

import tensorflow as tf

# Without its sign, a float32 has this many bits. As an integer, they sort as the float does.
_MAGNITUDE_BITS = 31


def by_value(magnitudes: tf.Tensor, sparsity: tf.Tensor) -> tf.Tensor:
    """Keeps the largest, and at least one."""
    return tf.reshape(_largest(tf.reshape(magnitudes, [-1]), sparsity), magnitudes.shape)


def by_block(
    magnitudes: tf.Tensor, sparsity: tf.Tensor, block_size: tuple[int, int], pooling_type: str
) -> tf.Tensor:
    """Keeps whole blocks of the matrix whose columns are the weight's last axis."""
    shape = magnitudes.shape
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    pool = tf.nn.avg_pool2d if pooling_type == "AVG" else tf.nn.max_pool2d
    # "SAME" pads on both sides, which would shift the blocks. So the short ones are padded here.
    padding = [(0, 0), (0, -rows % block_size[0]), (0, -columns % block_size[1]), (0, 0)]
    image = tf.reshape(magnitudes, [1, rows, columns, 1])
    sizes, shares = (
        pool(tf.pad(each, padding), block_size, block_size, "VALID")[0, :, :, 0]
        for each in (image, tf.ones_like(image))
    )
    kept = by_value(sizes / shares, sparsity)
    kept = tf.repeat(tf.repeat(kept, block_size[0], 0), block_size[1], 1)
    return tf.reshape(kept[:rows, :columns], shape)


def m_by_n(magnitudes: tf.Tensor, zeros: int, length: int, axis: int) -> tf.Tensor:
    """Drops the `zeros` smallest in each run of `length` along `axis`. A short run is padded."""
    shape = magnitudes.shape
    outer, size, inner = math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), -1
    padded = tf.pad(
        tf.reshape(magnitudes, [outer, size, inner]), [(0, 0), (0, -size % length), (0, 0)]
    )
    runs = tf.reshape(padded, [-1, length, padded.shape[2]])
    ranks = tf.argsort(tf.argsort(runs, 1, "DESCENDING", stable=True), 1)
    return tf.reshape(tf.reshape(ranks < length - zeros, padded.shape)[:, :size], shape)


@tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([])], autograph=False)
def _largest(magnitudes: tf.Tensor, sparsity: tf.Tensor) -> tf.Tensor:
    """Finds the threshold a bit at a time. That is quicker than a sort, and runs on any device."""
    size = tf.cast(tf.size(magnitudes, tf.int64), tf.float64)
    count = tf.cast(tf.maximum(tf.round(size * tf.cast(1 - sparsity, tf.float64)), 1), tf.int64)

    def try_bit(bit: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        enough = tf.math.count_nonzero(magnitudes >= tf.bitcast(found + bit, tf.float32)) >= count
        return bit // 2, tf.where(enough, found + bit, found)

    _, found = tf.while_loop(lambda bit, _: bit > 0, try_bit, (2 ** (_MAGNITUDE_BITS - 1), 0))
    threshold = tf.bitcast(found, tf.float32)
    above, tied = magnitudes > threshold, magnitudes == threshold
    places = tf.cumsum(tf.cast(tied, tf.int64))
    return above | (tied & (places <= count - tf.math.count_nonzero(above)))
