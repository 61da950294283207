"""Batch normalization over the batches of all ranks."""

from typing import Any

import keras
import tensorflow as tf

from weightbook import distribute
from weightbook._compat import keras_layers
from weightbook.horovod import _collectives, _ranks


@keras.saving.register_keras_serializable("weightbook")
class SyncBatchNormalization(keras_layers.WithOwnMoments, keras.layers.BatchNormalization):
    """`BatchNormalization` whose training statistics are those of all ranks' examples together.

    >>> layer = hvd.SyncBatchNormalization()
    >>> float(tf.round(tf.math.reduce_std(layer(3 * x, training=True))))
    1.0

    The ranks' batches may differ in size, and masked steps do not count. For inference it is the
    plain layer, and needs no `init`.

    Args:
        fused: Must be False.
        **kwargs: As for `keras.layers.BatchNormalization`.
    """

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization cannot be fused. Leave out `fused`.")
        super().__init__(**kwargs)

    @tf.autograph.experimental.do_not_convert
    def moments(self, inputs: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        axis = self.axis % inputs.shape.rank
        axes = [other for other in range(inputs.shape.rank) if other != axis]
        if mask is None:
            count = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes))
            mean, variance = tf.nn.moments(inputs, axes)
        else:
            kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
            weights = tf.cast(kept, inputs.dtype)
            count = tf.reduce_sum(weights, axes)
            mean, variance = tf.nn.weighted_moments(tf.where(kept, inputs, 0), axes, weights)

        # In float32, taking the squared mean away again would lose a variance that is far smaller.
        count, mean, variance = (tf.cast(x, tf.float64) for x in (count, mean, variance))
        own = tf.stack([tf.ones_like(mean), mean, variance + mean**2])
        own = tf.where(count > 0, own, 0) * count
        allreduce: Any = _collectives.allreduce if _ranks.is_initialized() else distribute.allreduce
        count, total, squares = tf.unstack(allreduce(own, op=distribute.Sum), 3)
        mean = tf.math.divide_no_nan(total, count)
        variance = tf.maximum(tf.math.divide_no_nan(squares, count) - mean**2, 0)
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
