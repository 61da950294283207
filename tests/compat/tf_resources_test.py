"""Fails when TensorFlow renames the methods that a resource must override."""

import gc

import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook._compat import tf_resources


class Seven(tf_resources.Resource):
    def create_handle(self):
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=self.shared_name)

    def initialize(self):
        return tf.raw_ops.AssignVariableOp(resource=self.handle, value=7)

    def read(self):
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=tf.int32)


@helpers.quick
class ResourceTest(helpers.TestCase):
    def export(self, resource):
        folder, root = helpers.temp_dir(self), tf.Module()
        root.resource = resource
        tf.saved_model.save(root, folder, tf.function(lambda: resource.read(), input_signature=[]))
        return folder

    def test_loading_fills_the_resource_and_a_signature_keeps_it_alive(self):
        serve = tf.saved_model.load(self.export(Seven())).signatures["serving_default"]
        gc.collect()
        self.assertEqual(serve()["output_0"], 7)

    def test_a_resource_survives_an_export_and_is_freed_with_its_object(self):
        resource = Seven()
        resource.initialize()
        handle = tf.identity(resource.handle)
        self.export(resource)
        gc.collect()
        self.assertEqual(resource.read(), 7)
        del resource
        gc.collect()
        self.assertFalse(tf.raw_ops.VarIsInitializedOp(resource=handle))


if __name__ == "__main__":
    absltest.main()
