"""What `adapt` found comes back with the weights, from a packed file and from a checkpoint."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers

WORDS, NUMBERS = ["a a a b b c", "c c c b b a"], helpers.normal(2, 40, 1) * [[[1]], [[9]]]
X = [tf.constant([["a c"], ["b d"], ["c c"]]), tf.constant(NUMBERS[0, :3], tf.float32)]
FORMATS = (
    ("packed", wb.export.save_packed, lambda model, path: wb.export.load_packed(path, model)),
    ("checkpoint", wb.export.save_checkpoint, wb.export.restore_checkpoint),
)


def adapted(which, vocabulary=None):
    text, number = keras.Input((1,), dtype="string"), keras.Input((1,))
    tokens = layers.TextVectorization(8, output_sequence_length=2, vocabulary=vocabulary)
    bins, scaled = layers.Discretization(num_bins=4), layers.Normalization()
    if not vocabulary:
        tokens.adapt([WORDS[which]])
    bins.adapt(NUMBERS[which])
    scaled.adapt(NUMBERS[which])
    rows = layers.Embedding(8, 64)(layers.Concatenate()([tokens(text), bins(number)]))
    return keras.Model([text, number], layers.Flatten()(rows) * scaled(number))


class AdaptedTest(helpers.TestCase):
    @parameterized.named_parameters(*FORMATS)
    def test_a_model_that_has_run_gives_the_saved_outputs(self, save, restore):
        saved, path = wb.cluster_weights(adapted(0), 4), helpers.temp_dir(self) / "model"
        save(saved, path)
        for model in adapted(1), wb.cluster_weights(adapted(1), 4):
            self.assertNotAllClose(model.predict_on_batch(X), saved(X))
            restore(model, path)
            self.assertAllClose(model(X), saved(X))
            self.assertAllClose(model.predict_on_batch(X), saved(X))

    @parameterized.named_parameters(*FORMATS)
    def test_another_vocabulary_in_the_arguments_is_refused(self, save, restore):
        path = helpers.temp_dir(self) / "model"
        for ours, theirs in (None, "cba"), ("cba", None), ("cba", "abc"):
            save(wb.cluster_weights(adapted(0, ours and list(ours)), 4), path)
            model = adapted(0, theirs and list(theirs))
            before = np.array(model(X))
            with self.assertRaisesRegex(ValueError, "has another vocabulary"):
                restore(model, path)
            self.assertAllEqual(model(X), before)


if __name__ == "__main__":
    tf.test.main()
