"""Fails if Keras's attention layers no longer call the methods that we override."""

import keras
import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook._compat import keras_attention


@helpers.quick
class KerasAttentionTest(helpers.TestCase):
    def test_a_query_with_nothing_to_attend_to_gives_each_value_an_equal_share(self):
        x, mask = tf.constant(helpers.normal(2, 4, 3)), tf.constant([[False] * 4, [True] * 4])

        class Plain(keras_attention.EvenAttention, keras.layers.Attention):
            pass

        class MultiHead(keras_attention.EvenMultiHeadAttention, keras.layers.MultiHeadAttention):
            pass

        for _, scores in (
            Plain()([x, x], mask=[None, mask], return_attention_scores=True),
            MultiHead(2, 2)(x, x, attention_mask=mask[:, None], return_attention_scores=True),
        ):
            self.assertAllClose(scores[0], np.full(scores[0].shape, 0.25))
            self.assertNotAllClose(scores[1], scores[0])


if __name__ == "__main__":
    tf.test.main()
