"""Tables in SavedModels."""

import gc
import json
import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.core.protobuf import saved_model_pb2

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


def without_python_kernels(path):
    """Makes any attempt to find a kernel for a call into Python fail, as it would in C++."""
    proto = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    functions = proto.meta_graphs[0].graph_def.library.function
    nodes = [node for each in functions for node in each.node_def if "PyFunc" in node.op]
    assert nodes
    for node in nodes:
        node.attr["_kernel"].s = b"missing"
    path.write_bytes(proto.SerializeToString())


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
        tf.saved_model.save(root, folder / "traced_before", serve.get_concrete_function())
        wb.export.save_saved_model(clustered, folder / "clustered", input_signature=_NAMED)
        wb.export.save_saved_model(frozen, folder / "frozen", input_signature=_NAMED)
        without_python_kernels(folder / "traced_before" / "saved_model.pb")
        (folder / "keras").rename(folder / "moved")

        for name in "moved", "clustered":
            self.assertNotRegex(stored(folder / name), "slot|usage|optimizer")
            self.assertLen(list((folder / name).glob("variables/*.data-*")), 7)
        for name in "moved", "whole", "clustered":
            self.assertNotIn(b"PyFunc", (folder / name / "saved_model.pb").read_bytes())
        self.assertIn("slot.velocity", stored(folder / "whole"))
        self.assertLen(list((folder / "whole").glob("variables/*.data-*")), 7)

        x = {
            "age": [[0.5]] * 3,
            "user": [0, -1, 77],
            "friend": [1, 5, 0],
            "word": ["", "wörd 3", "?"],
        }
        sources = {"moved": model, "whole": model, "clustered": clustered, "frozen": frozen}
        sources["traced_before"] = model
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

    @parameterized.parameters("float32", "float16", "bfloat16")
    def test_a_loaded_table_has_every_chunk_or_none(self, row_dtype):
        for count in 0, 300:
            model, keys = support.ranker("a", row_dtype=row_dtype, shards=2), np.arange(-9, 309)
            model.get_layer("a").assign(np.arange(count)[::-1], helpers.normal(count, 4))
            with support.small_chunks():
                model.export(folder := helpers.temp_dir(self), verbose=False)
            loaded = tf.saved_model.load(folder)
            self.assertAllClose(loaded.serve([keys]), model(keys))

    def test_a_reloaded_table_frees_the_old_one(self):
        def resident_bytes():
            loaded = tf.saved_model.load(folder)
            self.assertAllEqual(loaded.serve(np.array([1])), np.ones((1, 256)))
            del loaded
            gc.collect()
            return 4096 * int(pathlib.Path("/proc/self/statm").read_text().split()[1])

        model = helpers.sequential((), DynamicEmbedding(256), dtype="int64")
        model.layers[0].assign(np.arange(50_000), rows := np.ones((50_000, 256), "float32"))
        model.export(folder := helpers.temp_dir(self), verbose=False)
        sizes = [resident_bytes() for _ in range(9)]
        self.assertLess(sizes[-1] - sizes[2], 3 * rows.nbytes)

    @parameterized.parameters(False, True)
    def test_ragged_and_sparse_inputs_and_the_names_of_features_survive(self, clustered):
        inputs = {
            "genres": keras.Input((None,), dtype="string", ragged=True),
            "tags": keras.Input((None,), dtype="int64", sparse=True),
            "user": keras.Input((), dtype="int64"),
        }
        tables = {n: DynamicEmbedding(2, combiner=None if n == "user" else "sum") for n in inputs}
        model = keras.Model(inputs, {"score": sum(tables[n](x) for n, x in inputs.items())})
        tables["genres"].assign(["a"], [[1, 2]])
        model = cluster_table(model) if clustered else model
        genres, user = tf.ragged.constant([["a", "b"], []]), tf.constant([1, 2], tf.int64)
        tags = tf.sparse.from_dense(tf.constant([[0, 5], [6, 7]], tf.int64))
        wb.export.save_saved_model(model, folder := helpers.temp_dir(self))
        loaded, x = tf.saved_model.load(folder), {"genres": genres, "tags": tags, "user": user}
        self.assertAllClose(loaded.serve(x), model(x))
        parts = {f"genres_{n}": getattr(genres, n) for n in ("values", "row_splits")}
        parts |= {f"tags_{n}": getattr(tags, n) for n in ("indices", "values", "dense_shape")}
        self.assertAllClose(loaded.signatures["serving_default"](user=user, **parts), model(x))

    @parameterized.parameters(([7, 2**60],), (["a", "b"],))
    def test_a_sequential_without_an_input_takes_its_tables_type(self, ids):
        model = support.compiled(keras.Sequential([DynamicEmbedding(4), keras.layers.Dense(1)]))
        model.train_on_batch(ids := tf.constant(ids), np.ones(2))
        for each in model, cluster_table(model):
            wb.export.save_saved_model(each, folder := helpers.temp_dir(self))
            loaded = tf.saved_model.load(folder)
            self.assertAllClose(loaded.serve(ids), each(ids))


if __name__ == "__main__":
    absltest.main()
