"""Tables in SavedModels."""

import json

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import weightbook as wb
from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import DynamicEmbedding, cluster_table

# The second loader is the one that TensorFlow Serving follows.
_SERVE = """
import gc, json, sys, tensorflow as tf
x, results = json.loads(sys.argv[1]), []
for path in sys.argv[2:]:
    serve = tf.saved_model.load(path).signatures["serving_default"]
    gc.collect()
    specs = serve.structured_input_signature[1]
    results += serve(**{n: tf.constant(x[n], spec.dtype) for n, spec in specs.items()}).values()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], path)
        served = graph.signature_def["serving_default"]
        feeds = {tensor.name: x[name] for name, tensor in served.inputs.items()}
        results += session.run([tensor.name for tensor in served.outputs.values()], feeds)
assert "weightbook" not in sys.modules
print(json.dumps([tf.constant(result).numpy().tolist() for result in results]))
"""
_NAMED = [{n: tf.TensorSpec(s.shape, s.dtype, n) for n, s in support.SIGNATURE[0].items()}]


def stored(directory):
    return " ".join(name for name, _ in tf.train.list_variables(f"{directory}/variables/variables"))


class SavedModelTest(support.TestCase):
    def test_stock_tensorflow_serves_every_export(self):
        folder, model = helpers.temp_dir(self), support.trained(shards=3, max_size=99)
        clustered = support.train(support.compiled(wb.cluster_weights(model, 4)), [4])
        frozen = wb.cluster_weights(cluster_table(model), 4)
        model.export(folder / "keras", input_signature=_NAMED, verbose=False)
        serve = tf.function(lambda x: model(x), input_signature=_NAMED)
        root = tf.train.Checkpoint(
            tables=dict(model.tables), weights=[w.value for w in model.weights]
        )
        tf.saved_model.save(root, folder / "whole", serve)
        wb.export.save_saved_model(clustered, folder / "clustered", input_signature=_NAMED)
        wb.export.save_saved_model(frozen, folder / "frozen", input_signature=_NAMED)
        (folder / "keras").rename(folder / "moved")

        for name in "moved", "clustered":
            self.assertNotRegex(stored(folder / name), "slot|usage|optimizer")
            self.assertLen(list((folder / name).glob("variables/*.data-*")), 7)
        self.assertIn("slot.velocity", stored(folder / "whole"))
        self.assertLen(list((folder / "whole").glob("variables/*.data-*")), 7)

        x = {
            "age": [[0.5]] * 3,
            "user": [0, -1, 77],
            "friend": [1, 5, 0],
            "word": ["", "wörd 3", "?"],
        }
        sources = {"moved": model, "whole": model, "clustered": clustered, "frozen": frozen}
        result = helpers.python("-c", _SERVE, json.dumps(x), *(folder / name for name in sources))
        x = {name: tf.constant(values, _NAMED[0][name].dtype) for name, values in x.items()}
        expected = [source(x) for source in sources.values() for _ in "ab"]
        self.assertAllClose(json.loads(result.stdout), expected)

    @helpers.quick
    def test_a_saved_model_of_a_keras_model_also_restores_as_a_checkpoint(self):
        def make(shards):
            model = helpers.sequential((), DynamicEmbedding(2, shards=shards), dtype="int64")
            model.compile(wb.embeddings.DynamicEmbeddingOptimizer("adagrad"), "mse")
            return model

        source, target, folder, x = make(2), make(3), helpers.temp_dir(self), support.EXTREMES
        source.train_on_batch(x, np.ones((len(x), 2)))
        tf.saved_model.save(source, folder)
        tf.train.Checkpoint(target).restore(str(folder)).expect_partial()
        self.assertSameTable(source.layers[0], target.layers[0], ["accumulator"])
        loaded, expected = tf.saved_model.load(folder), source(x)
        source.layers[0].remove(x)  # The loaded table is another.
        self.assertAllEqual(
            *loaded.signatures["serving_default"](tf.constant(x)).values(), expected
        )


if __name__ == "__main__":
    absltest.main()
