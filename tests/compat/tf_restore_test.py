"""Fails when TensorFlow or Keras change the private parts of restoring that weightbook uses."""

from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook._compat import tf_checkpoints, tf_restore


class Probe(tf_checkpoints.Trackable):
    """An object with a saver of its own."""


tf_checkpoints.register_saver("probe", (Probe,), lambda trackables, prefix: [])


def layer_with(**variables):
    layer = keras.Layer()
    for name, value in variables.items():
        setattr(layer, name, keras.Variable(value))
    return layer


@helpers.quick
class RestoreTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        saved = tf.train.Checkpoint(probe=Probe(), layer=layer_with(early=1.0, late=2.0))
        self.prefix = saved.write(str(helpers.temp_dir(self) / "ckpt"))

    def read(self):
        """Restores into a layer that lacks `late`. Returns the layer, its nodes and the restore."""
        self.root = tf.train.Checkpoint(probe=Probe(), layer=layer_with(early=0.0))
        saver, restores = tf_checkpoints.saver_class(), []

        def wrapper(graph, request):
            self.assertEqual(list(graph.saved_by("probe", "probe").values()), ["probe"])
            self.assertEqual((request.prefix, request.root), (self.prefix, self.root))
            self.assertIs(request.children["layer"], self.root.layer)
            restores.append(request.run())

        with mock.patch.object(saver, "restore", saver.restore):
            tf_restore.wrap_restores(wrapper)
            self.status = self.root.read(self.prefix).expect_partial()
        (restore,) = restores
        return self.root.layer, restore.children(restore.children(0)["layer"]), restore

    def test_a_restore_describes_the_checkpoint_and_what_it_has_matched(self):
        layer, nodes, restore = self.read()
        self.assertEqual(restore.path, self.prefix)
        self.assertIs(restore.matched()[nodes["early"]], layer.early)
        self.assertNotIn(nodes["late"], restore.matched())
        self.assertEqual(tf.train.load_variable(self.prefix, restore.tensor_name(nodes["late"])), 2)
        self.assertIsNone(restore.tensor_name(0))
        self.assertTrue(restore.has_restored(layer.early))

    def test_a_watcher_hears_of_later_matches(self):
        (layer, nodes, restore), heard = self.read(), {}
        restore.watch(heard.update)
        layer.late = keras.Variable(0.0)
        self.assertEqual(layer.late.numpy(), 2)
        self.assertEqual(list(heard), [nodes["late"]])

    def test_a_deferred_variable_can_be_cancelled_and_then_marked_as_restored(self):
        layer, nodes, restore = self.read()
        restore.cancel_deferred_variables(layer)
        layer.late = keras.Variable(0.0)
        self.assertEqual(layer.late.numpy(), 0)
        self.assertFalse(restore.has_restored(layer.late))
        self.assertRaises(AssertionError, self.status.assert_consumed)
        restore.mark_restored(nodes["late"], layer.late)
        self.assertTrue(restore.has_restored(layer.late))
        self.status.assert_consumed()

    def test_a_never_restored_variable_keeps_its_value_and_its_shape(self):
        class Kept(tf_restore.NeverRestored, keras.Variable):
            pass

        layer = keras.Layer()
        layer.early = Kept([7.0, 8.0])
        tf.train.Checkpoint(layer=layer).read(self.prefix).expect_partial()
        self.assertAllEqual(layer.early.numpy(), [7, 8])

    def test_a_variable_can_be_restored_through_assign(self):
        class Doubling(tf_restore.RestoredByAssign, keras.Variable):
            def assign(self, value):
                return super().assign(2 * value)

        layer = keras.Layer()
        layer.late = Doubling(0.0)
        tf.train.Checkpoint(layer=layer).read(self.prefix).expect_partial()
        self.assertEqual(layer.late.numpy(), 4)

    def test_force_assign_works_where_keras_defers_or_drops_assignments(self):
        old = keras.Variable(0.0)
        with keras.StatelessScope():
            new = keras.Variable("zeros", shape=())
            tf_restore.force_assign(old, 1.0)
            tf_restore.force_assign(new, 2.0)
        self.assertEqual((old.numpy(), new.numpy()), (1, 2))


if __name__ == "__main__":
    absltest.main()
