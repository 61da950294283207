"""A keras-hub task's preprocessor is kept where the format can, and is never lost in silence."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes

TEXTS = ["a b", "c a b", "d"]


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    """Like keras-hub's tasks, it runs its preprocessor in `predict` only."""

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return self.preprocessor(x)


class Preprocessor(layers.TextVectorization):
    """It has the name of keras-hub's base class."""


def task(inputs, layer, preprocessor):
    model = Task(inputs, layer(inputs), name="task")
    model.preprocessor = preprocessor
    return wb.cluster_weights(model, 4, in_place=True)


def text_task(preprocessor=None):
    words = layers.TextVectorization(vocabulary=["a", "b", "c"], output_sequence_length=4)
    ids = keras.Input((4,), dtype="int64", name="ids")
    return task(ids, layers.Embedding(5, 8), preprocessor or words)


class PreprocessorTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = str(helpers.temp_dir(self) / "exported")

    def test_a_saved_model_takes_raw_text_and_images_of_any_size(self):
        images = task(keras.Input((6, 6, 3)), layers.Conv2D(4, 3), layers.Resizing(6, 6))
        for model, raw in (text_task(), TEXTS), (images, helpers.normal(2, 9, 7, 3)):
            wb.export.save_saved_model(model, self.path)
            runtimes.assert_saved_model_compressed(self, self.path)
            loaded, prepared = tf.saved_model.load(self.path), model.preprocessor(raw)
            self.assertAllClose(loaded.serve_raw(tf.constant(raw)), model(prepared))
            self.assertAllClose(loaded.serve(prepared), model(prepared))

    def test_the_preprocessor_can_be_taken_off_a_clustered_model(self):
        model = text_task()
        model.preprocessor = None
        self.assertIsNone(wb.strip_clustering(model).preprocessor)
        wb.export.save_saved_model(model, self.path)
        self.assertNotIn("serve_raw", tf.saved_model.load(self.path).signatures)

    @parameterized.parameters(None, "xy")
    def test_a_packed_file_leaves_out_a_preprocessor_that_was_replaced(self, words):
        def model_with(*vocabularies):
            model = Task(ids := keras.Input((4,), dtype="int64"), layers.Embedding(5, 8)(ids))
            for each in vocabularies:
                model.preprocessor = each and Preprocessor()
                if each:
                    model.preprocessor.set_vocabulary(list(each))
            return model

        wb.export.save_packed(wb.cluster_weights(model_with("abc", words), 4), self.path)
        loaded = wb.export.load_packed(self.path, model_with(words and "pq"))
        found = loaded.preprocessor and loaded.preprocessor.get_vocabulary(False)
        self.assertEqual(found, words and list(words))

    def test_a_saved_model_says_that_it_cannot_hold_python(self):
        def in_python(texts):
            ids = tf.py_function(lambda x: np.ones((len(x), 4), "int64"), [texts], tf.int64)
            return tf.ensure_shape(ids, [None, 4])

        with self.assertWarnsRegex(UserWarning, "cannot hold the preprocessor of task"):
            wb.export.save_saved_model(text_task(in_python), self.path)
        self.assertNotIn("serve_raw", tf.saved_model.load(self.path).signatures)

    @parameterized.parameters(wb.export.save_litert, wb.export.save_onnx)
    def test_a_runtimes_file_says_so_and_is_checked_on_raw_text(self, save):
        model = text_task()
        self.enter_context(helpers.packing_everything())
        with self.assertWarnsRegex(UserWarning, "inputs.* are what model.preprocessor returns"):
            report = save(model, self.path, calibration_data=np.array(TEXTS, object))
        self.assertLess(report.error, 1e-5)
        runtimes.assert_compressed(self, self.path, wb.clustering.codebooks(model))
        ids = np.asarray(model.preprocessor(TEXTS))
        is_onnx = save is wb.export.save_onnx
        outputs = (runtimes.run_onnx if is_onnx else runtimes.run_litert)(self.path, ids)
        self.assertAllClose(keras.tree.flatten(outputs)[0], model(ids))
        self.assertLess(wb.compare(model, self.path, np.array(TEXTS, object)).error, 1e-5)


if __name__ == "__main__":
    tf.test.main()
