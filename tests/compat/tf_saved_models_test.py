"""Fails if TensorFlow moves the records of a SavedModel, or numbers its objects differently."""

import tensorflow as tf

from tests import helpers
from weightbook._compat import tf_saved_models


@helpers.quick
class TfSavedModelsTest(helpers.TestCase):
    def test_a_variable_has_one_number_in_the_graph_and_in_the_checkpoint(self):
        folder, module = helpers.temp_dir(self), tf.Module()
        module.a, module.b = tf.Variable(1.0), tf.Variable(2.0)
        tf.saved_model.save(module, str(folder))
        graph = tf_saved_models.meta_graph((folder / "saved_model.pb").read_bytes())
        numbers = {x.local_name: x.node_id for x in graph.object_graph_def.nodes[0].children}
        checkpoint = tf.train.load_checkpoint(str(folder / "variables/variables"))
        keys = tf_saved_models.variable_keys(checkpoint)
        self.assertEqual([checkpoint.get_tensor(keys[numbers[name]]) for name in "ab"], [1, 2])


if __name__ == "__main__":
    tf.test.main()
