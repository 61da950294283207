"""Fails when TensorFlow changes the private parts of saving that weightbook hooks into."""

import os
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook._base import tensor_files
from weightbook._compat import tf_checkpoints, wrapping


class Custom(tf_checkpoints.Trackable):
    """An object whose saver calls `on_save` with the prefix."""

    def __init__(self, on_save):
        self.on_save = on_save


def _save(trackables, saver_prefix):
    (custom,) = trackables.values()
    return custom.on_save(tf_checkpoints.checkpoint_prefix(saver_prefix.numpy().decode(), "test"))


tf_checkpoints.register_saver("test", (Custom,), _save)


def stored_names(prefix):
    return " ".join(name for name, _ in tf.train.list_variables(prefix))


@helpers.quick
class CheckpointsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = helpers.temp_dir(self)
        self.prefix = str(self.folder / "ckpt")

    def test_a_child_that_is_no_attribute_is_saved(self):
        layer, variable = keras.layers.Identity(), tf.Variable(1.0)
        self.assertIsNone(tf_checkpoints.get_child(layer, "extra"))
        for child in tf.Variable(0.0), variable:
            tf_checkpoints.add_child(layer, "extra", child)
        self.assertIs(tf_checkpoints.get_child(layer, "extra"), variable)
        tf.train.Checkpoint(layer=layer).write(self.prefix)
        self.assertIn("layer/extra/", stored_names(self.prefix))

    def test_children_may_be_added_late_or_for_a_saved_model_alone(self):
        late, exported = tf.Variable(1.0), tf.Variable(2.0)

        class Parent(tf_checkpoints.Trackable):
            def before_listing_children(self):
                tf_checkpoints.add_child(self, "late", late)

            def saved_model_children(self):
                return {"exported": exported}

        root = tf.train.Checkpoint(parent=Parent())
        names = stored_names(root.write(self.prefix))
        self.assertIn("parent/late/", names)
        self.assertNotIn("exported", names)
        tf.saved_model.save(root, self.folder / "saved")
        self.assertEqual(tf.saved_model.load(self.folder / "saved").parent.exported.numpy(), 2.0)

    def test_the_export_of_keras_finds_a_resource_that_only_a_saved_model_holds(self):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [7]), 0)

        class Parent(tf_checkpoints.Trackable):
            def saved_model_children(self):
                return {"table": table}

        layer = keras.layers.Lambda(lambda ids: table.lookup(ids), output_shape=())
        tf_checkpoints.add_child(layer, "parent", Parent())
        helpers.sequential((), layer, dtype="int32").export(self.folder / "saved", verbose=False)
        self.assertAllEqual(tf.saved_model.load(self.folder / "saved").serve([1, 2]), [7, 0])

    def test_an_asynchronous_save_can_be_refused(self):
        class Parent(tf_checkpoints.NotAsynchronous, tf_checkpoints.Trackable):
            asynchronous_error = "asynchronous"

        tf.train.Checkpoint(parent=Parent()).write(self.prefix)
        with self.assertRaisesRegex(ValueError, "asynchronous"):
            options = tf.train.CheckpointOptions(enable_async=True)
            tf.train.Checkpoint(parent=Parent()).write(self.prefix, options)

    def test_one_layer_can_have_more_children(self):
        layer, extra = keras.layers.ReLU(), tf.Variable(1.0)
        vars(layer).update(tf_checkpoints.with_more_children(layer, lambda: {"extra": extra}))
        self.assertIs(tf.train.TrackableView.children(layer)["extra"], extra)

    def test_a_callback_hears_when_a_layers_children_are_listed(self):
        layer, heard = keras.layers.Identity(), []
        with mock.patch.object(keras.Layer, "_trackable_children", keras.Layer._trackable_children):
            tf_checkpoints.before_listing_layers(heard.append)
            tf.train.Checkpoint(layer=layer).write(self.prefix)
        self.assertIn(layer, heard)

    def test_a_savers_file_is_merged_and_its_temporary_folder_removed(self):
        def write(prefix):
            self.assertEqual(prefix, self.prefix)
            own = tf_checkpoints.temporary_prefix(prefix) + "own"
            tensor_files.save_tensors(own, {"mine": 5})
            return [tf.constant(own)]

        checkpoint = tf.train.Checkpoint(custom=Custom(write))
        checkpoint.write(self.prefix)
        self.assertEqual(tf.train.load_variable(self.prefix, "mine"), 5)
        self.assertCountEqual(
            os.listdir(self.folder),
            ["ckpt.index", "ckpt.data-00000-of-00002", "ckpt.data-00001-of-00002"],
        )

    def test_a_save_can_be_sent_elsewhere(self):
        elsewhere, weight = str(helpers.temp_dir(self) / "other"), tf.Variable(1.0)

        def choose(objects, prefix):
            return elsewhere if any(each is weight for each in objects()) else prefix

        saver = tf_checkpoints.saver_class()
        with mock.patch.object(saver, "save", saver.save):
            tf_checkpoints.choose_prefixes(choose)
            self.assertEqual(tf.train.Checkpoint(weight=weight).write(self.prefix), self.prefix)
        self.assertEmpty(os.listdir(self.folder))
        self.assertIn("weight/", stored_names(elsewhere))

    def test_a_name_that_has_moved_is_reported(self):
        with self.assertRaisesRegex(ImportError, r"needs Layer._gone, which TensorFlow \d"):
            wrapping.wrap_method(keras.Layer, "_gone", print)


if __name__ == "__main__":
    absltest.main()
