"""Makes more inputs for tuning by mixing two, as in mixup (Zhang et al., 2018).

No label is needed for a mixture, since the original model says what it should give.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf


def mixed(batch: Any, other: Any, spread: float, seed: int) -> Any:
    """Each of `batch`'s inputs, with a share of one from `other`.

    The share is up to a half. It comes from a Beta distribution with the parameter `spread`.
    """
    rng, count = np.random.default_rng(seed), keras.tree.flatten(batch)[0].shape[0] or 1
    shares, order = rng.beta(spread, spread, count), rng.permutation(count)
    shares = np.minimum(shares, 1 - shares)

    def mix(own: Any, second: Any) -> Any:
        if not isinstance(own, tf.Tensor) or own.dtype == tf.string or own.shape[:1] != [count]:
            return own
        a, b = np.asarray(own), np.asarray(second if second.shape == own.shape else own)[order]
        share = shares.reshape(-1, *[1] * (a.ndim - 1))
        is_amount = own.dtype.is_floating and (a.ndim > 2 or (a % 1).any())
        if is_amount or own.dtype == tf.uint8:
            return tf.cast(np.float32(1 - share) * a + np.float32(share) * b, own.dtype)
        # An id is taken whole, from the same position. Zero is usually padding.
        return tf.constant(np.where((rng.random(a.shape) < share) & (a != 0) & (b != 0), b, a))

    return keras.tree.map_structure(mix, batch, other)
