"""A graph on a GPU launches the Triton kernels.

`stand_in_gpu_test.py` runs this file on two stand-in GPUs. There our kernels run in Triton's
interpreter, while TensorFlow's and XLA's own kernels do nothing. So a result means something only
if our kernels computed it from inputs that were copied to the device.
"""

import functools
import os
import tempfile
import threading
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.kernels import stand_in
from weightbook import kernels
from weightbook.kernels import _dispatch, _first_use
from weightbook.kernels._selfcheck import on_tensorflow, problems, reference
from weightbook.kernels._triton import tiling

launches = None
TRIAL = _first_use.fault
VALUES, CENTROIDS = helpers.normal(50, 44), helpers.normal(5, seed=1)
INDICES = np.abs(VALUES[..., None] - CENTROIDS).argmin(-1)


def setUpModule():
    global launches
    launches = stand_in.Launches()
    tiling._GUESSED_PROGRAMS = 2  # Quicker to interpret, and each must then loop.


def named(name):
    return [launch for launch in launches if launch.name == name]


def one_of_each():
    """A problem for each job and way of tiling. Its cost is in compiling, not in its size."""
    wanted = "2051 float32", "37x36x1", "3x5x7", "width 3,", "width 13", "width 131", "45x5x1"
    return [p for p in problems.to_check() if any(word in p.label for word in wanted)]


@keras.saving.register_keras_serializable("stand_in")
class Scale(keras.Layer):
    """Has a kernel and no matrix product, for which TensorFlow would need cuBLAS."""

    def build(self, shape):
        self.kernel = self.add_weight(shape[1:], "zeros", name="kernel")

    def call(self, x):
        return x * self.kernel


def total(y, outputs):
    """A loss whose gradient computes no shape on the GPU. That of a mean would."""
    return tf.reduce_sum(outputs)


def clustered_model(**options):
    model = helpers.sequential(
        (50,), keras.layers.Embedding(50, 44, "zeros"), Scale(), dtype="int64"
    )
    model.set_weights([VALUES, VALUES])
    return wb.cluster_weights(model, 5, "linear", overrides={"*": {}}, **options)


class StandInGpuCases(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        launches.clear()
        self.addCleanup(kernels.set_backend, None)
        # The trials would add launches to those that a test counts.
        self.enter_context(mock.patch.object(_first_use, "fault", return_value=None))

    def tearDown(self):
        self.assertEqual(launches.faults, [])
        super().tearDown()

    def with_trials(self):
        """Returns the list of warnings."""
        _dispatch._jitted.cache_clear()
        self.addCleanup(_dispatch._jitted.cache_clear)
        self.enter_context(mock.patch.object(_first_use, "fault", TRIAL))
        self.enter_context(mock.patch.object(_dispatch, "_has_warned", threading.Event()))
        caught = self.enter_context(warnings.catch_warnings(record=True))
        warnings.filterwarnings("always", "weightbook")
        return caught

    def test_each_job_passes_a_trial_on_each_gpu_before_its_first_use(self):
        caught = self.with_trials()
        for problem in {(p.job, len(p.operands)): p for p in one_of_each()}.values():
            launches.clear()
            solve = tf.function(functools.partial(on_tensorflow.solve, problem), autograph=False)
            solve.get_concrete_function(*map(tf.constant, problem.operands))
            self.assertEqual({launch.device for launch in launches}, {0, 1}, problem.label)
        self.assertEqual([str(each.message) for each in caught], [])

    def test_a_trial_is_small_and_serves_each_shape_with_the_same_kernels(self):
        self.with_trials()
        for rows in 10**8, 10**7:
            specs = tf.TensorSpec([rows, 24]), tf.TensorSpec([None], tf.int64)
            tf.function(kernels.embedding_gather).get_concrete_function(*specs)
        self.assertEqual([launch.device for launch in launches], [0, 1])
        self.assertLess(launches[0].sizes[1], 1000)

    @parameterized.parameters(
        ("load", 9, "does not run on .*GPU:0"),
        ("launch", 10, "does not run on .*GPU:0"),
        ("result", 11, "other results than XLA on .*GPU:1"),
    )
    def test_xla_takes_the_place_of_a_kernel_that_fails_its_trial(self, step, k, reason):
        caught, centroids = self.with_trials(), np.arange(k, dtype="float32")
        is_wrong = step == "result"
        broken = mock.patch.object(launches, "broken_device", 1)
        with broken if is_wrong else launches.failing(step, 701):
            for indices in INDICES, INDICES[:9]:
                gather = tf.function(kernels.gather_centroids)
                graph = gather.get_concrete_function(indices, centroids).graph
                self.assertNotIn("XlaCallModule", str(graph.as_graph_def()))
        self.assertLen(caught, 1)
        self.assertRegex(str(caught[0].message), f"run in XLA, because .*{reason}")
        # The GPU still works, and so does a kernel that passes.
        self.assertAllEqual(kernels.nearest_centroid(VALUES, CENTROIDS), INDICES)

    def test_each_job_with_unknown_sizes(self):
        for problem in one_of_each():
            shapes = [list(operand.shape) for operand in problem.operands]
            for shape, operand in zip(shapes, problem.operands, strict=True):
                # The batch: the ids, or the longest axis but the channels.
                if operand.ndim == 3 or (operand.ndim == 1 and "rows" in problem.job):
                    shape[-1 if shape[0] == 1 else 0] = None
            specs = map(tf.TensorSpec, shapes, (x.dtype for x in problem.operands))
            solve = tf.function(functools.partial(on_tensorflow.solve, problem), autograph=False)
            launches.clear()
            results = solve.get_concrete_function(*specs)(*map(tf.constant, problem.operands))
            self.assertIsNone(problem.mismatch([r.numpy() for r in results]), problem.label)
            self.assertNotEmpty(launches)

    @parameterized.parameters("eager", "function", "jit")
    def test_each_mode(self, mode):
        snap = kernels.snap_to_centroids
        snap = snap if mode == "eager" else tf.function(snap, jit_compile=mode == "jit")
        values, centroids = tf.identity(VALUES), tf.identity(CENTROIDS)
        before = launches.bytes_to_host
        indices, snapped = snap(values, centroids)
        self.assertEqual(launches.bytes_to_host, before)
        self.assertAllEqual(indices, INDICES)
        self.assertAllEqual(snapped, CENTROIDS[INDICES])
        grids = [(launch.name, launch.grid) for launch in launches]
        self.assertEqual(grids, [("build_trees", (1, 1, 1)), ("snap", (1, 1, 2))])

    def test_one_graph_serves_both_devices_and_any_batch(self):
        signature = [tf.TensorSpec([None, 44]), tf.TensorSpec([5])]
        nearest = tf.function(kernels.nearest_centroid, input_signature=signature)
        for jit_compile in False, True:
            outer = tf.function(nearest, input_signature=signature, jit_compile=jit_compile)
            for device, count in ("CPU:0", 0), ("GPU:0", 1):
                launches.clear()
                with tf.device(device):
                    self.assertAllEqual(outer(VALUES[:9], CENTROIDS), INDICES[:9])
                self.assertLen(named("snap"), count)
        self.assertAllEqual(nearest(VALUES, CENTROIDS), INDICES)
        self.assertEqual(nearest(VALUES[:0], CENTROIDS).shape, (0, 44))

    def test_one_buffer_as_two_operands(self):
        centroids = tf.identity(CENTROIDS)
        self.assertAllEqual(kernels.nearest_centroid(centroids, centroids), range(5))

    def test_a_growing_variable_is_read_in_place(self):
        table = tf.Variable(VALUES[:10], shape=[None, 44])
        gather = tf.function(lambda ids: kernels.embedding_gather(table, ids))
        ids = np.array([3, 49, -1])
        self.assertAllEqual(gather(ids), reference.gather_rows(VALUES[:10], ids)[0])
        table.assign(VALUES)
        for _ in range(2):
            self.assertAllEqual(gather(ids), reference.gather_rows(VALUES, ids)[0])
        self.assertEqual([launch.sizes for launch in launches], [[3, 10], [3, 50], [3, 50]])

    @parameterized.product(mode=["eager", "function"], home=["CPU:0", "GPU:1"])
    def test_a_variable_on_another_device_is_read_there(self, mode, home):
        with tf.device(home):
            table = tf.Variable(VALUES)

        def gather(ids):
            with tf.device("GPU:0"):
                return kernels.embedding_gather(table, ids)

        gather = gather if mode == "eager" else tf.function(gather)
        self.assertAllEqual(gather(tf.constant([3], tf.int64)), VALUES[3:4])
        self.assertEqual([launch.device for launch in launches], [] if home == "CPU:0" else [1])

    @parameterized.parameters(False, True)
    def test_fit(self, jit_compile):
        model = clustered_model()
        model.compile(keras.optimizers.SGD(), total, jit_compile=jit_compile)
        ids, y = np.arange(250).reshape(5, 50) % 50, np.zeros((5, 50, 44), "float32")
        launches.clear()
        copied = []
        note = lambda *_: copied.append(launches.bytes_to_host)  # noqa: E731
        counter = keras.callbacks.LambdaCallback(on_train_begin=note, on_train_end=note)
        model.fit(ids, y, batch_size=3, verbose=0, callbacks=[counter])
        self.assertLess(copied[1] - copied[0], 100)  # The logs, and no weights.

        # Two rows of 44 indices fill whole words, so storing a row's takes those of its neighbour.
        gathered = [launch.sizes for launch in named("gather_rows")]
        self.assertCountEqual(gathered, [[rows, 50] for rows in (150, 300, 100, 200)])
        searches, sums = named("snap"), named("sum_on_chip")
        self.assertCountEqual([s.sizes[2] for s in sums], [2200, 150 * 44, 2200, 100 * 44])
        for launch in sums:
            sources = [s.buffers["indices"] for s in searches if s.sizes == launch.sizes]
            self.assertIn(launch.buffers["indices"], sources)
        for built in named("build_trees"):
            self.assertIn(built.buffers["bounds"], [s.buffers["bounds"] for s in searches])
        self.assertEqual({s.grid for s in searches if s.sizes[2] == 2200}, {(1, 1, 2)})

    def test_no_option_copies_to_the_host(self):
        options = {"preserve_sparsity": True, "cluster_gradient_aggregation": "avg"}
        model = clustered_model(cluster_per_channel=True, **options)
        ids = tf.constant(np.arange(50)[None])

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = total(None, model(ids, training=True))
            return tape.gradient(loss, model.trainable_variables)

        step()  # Tracing may read a captured tensor.
        before = launches.bytes_to_host
        step()
        self.assertNotEmpty(named("sum_on_chip"))
        self.assertEqual(launches.bytes_to_host, before)

    def test_each_replica_launches_on_its_own_device(self):
        # NCCL would need a real driver.
        strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice())
        with strategy.scope():
            values, centroids = tf.Variable(VALUES), tf.Variable(CENTROIDS)
            model = clustered_model()
            model.compile(keras.optimizers.SGD(), total, jit_compile=False)

        def step():
            return kernels.nearest_centroid(values, centroids), kernels.embedding_gather(
                values, [7]
            )

        launches.clear()
        results = strategy.experimental_local_results(tf.function(lambda: strategy.run(step))())
        for indices, rows in results:
            self.assertAllEqual(indices, INDICES)
            self.assertAllEqual(rows, VALUES[7:8])
        for name in "snap", "gather_rows":
            self.assertCountEqual([launch.device for launch in named(name)], [0, 1])

        launches.clear()
        # Endless, or TensorFlow would ask the GPUs whether they have data.
        data = tf.data.Dataset.from_tensors((np.zeros((2, 50), "int64"), np.zeros(2))).repeat()
        model.fit(data, steps_per_epoch=1, verbose=0)
        self.assertCountEqual([launch.device for launch in named("sum_on_chip")], [0, 0, 1, 1])

    def test_each_gpu_is_sent_only_its_share_of_a_batch(self):
        strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice())
        with strategy.scope():
            model = wb.distribute.prepare(helpers.sequential((1000,), Scale()))
            model.compile(keras.optimizers.SGD(), total, jit_compile=False)
        x, sent = helpers.normal(200, 1000), []
        note = lambda batch, logs: sent.append(launches.bytes_to_each_device)  # noqa: E731
        counter = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        model.fit(x, x[:, 0], batch_size=100, verbose=0, callbacks=[counter])
        self.assertAllClose(np.diff(sent, axis=0) / x[:100].nbytes, [[0.5, 0.5]], atol=0.05)

    @parameterized.parameters(False, True)
    def test_six_weights_take_the_launches_of_one_and_stay_on_the_gpu(self, per_channel):
        model = helpers.sequential((50, 7), *(Scale() for _ in range(6)))
        model.set_weights([VALUES[:, i : i + 7] for i in range(6)])
        options = {"preserve_sparsity": True, "cluster_per_channel": per_channel}
        model = wb.cluster_weights(model, 5, "linear", **options)
        model.compile(keras.optimizers.Adam(), total, jit_compile=False)
        step, x = tf.function(model.train_step), tf.identity(VALUES[None, :, :7])
        step((x, x))
        launches.clear()
        before = launches.bytes_to_host
        step((x, x))
        names = [launch.name for launch in launches if launch.name != "sum_parts"]
        self.assertEqual(names, ["build_trees", "snap", "sum_on_chip"])
        self.assertEqual(launches.bytes_to_host, before)

    def test_the_setting_forces_either_path(self):
        with mock.patch.dict(os.environ, WEIGHTBOOK_KERNELS="xla"):
            tf.function(kernels.nearest_centroid).get_concrete_function(VALUES, CENTROIDS)
            kernels.gather_centroids(INDICES, CENTROIDS)
            self.assertEmpty(launches)
            kernels.set_backend("triton")
            self.assertAllEqual(kernels.nearest_centroid(VALUES, CENTROIDS), INDICES)
            self.assertLen(launches, 2)
            with tf.device("CPU:0"), self.assertRaisesRegex(tf.errors.OpError, "platform"):
                kernels.nearest_centroid(VALUES, CENTROIDS)

    def test_a_packed_saved_model_keeps_its_weights_on_the_gpu(self):
        with tempfile.TemporaryDirectory() as path:
            with tf.device("CPU:0"):
                model = wb.cluster_weights(helpers.sequential((64,), keras.layers.Dense(64)), 4)
                wb.export.save_saved_model(model, path)
            loaded = tf.saved_model.load(path)
        (decoded,) = loaded.signatures["serving_default"].captured_inputs
        values = tf.raw_ops.ReadVariableOp(resource=decoded, dtype="float32")
        self.assertEqual(values.shape, [64 * 64])
        self.assertIn("GPU", values.backing_device)

    def test_exported_models_hold_no_ptx(self):
        with tf.device("CPU:0"):
            model = clustered_model()
            around = helpers.sequential((50,), model, dtype="int64")
            ids = np.arange(50)[None]
            expected = around.predict(ids, verbose=0)
            exporters = (
                functools.partial(model.export, verbose=False),
                functools.partial(around.export, verbose=False),
                functools.partial(wb.export.save_saved_model, model),
            )
            for export in exporters:
                with tempfile.TemporaryDirectory() as directory:
                    export(path := os.path.join(directory, "model"))
                    with open(os.path.join(path, "saved_model.pb"), "rb") as graph:
                        self.assertNotIn(b"XlaCallModule", graph.read())
                    loaded = tf.saved_model.load(path)
                    self.assertAllClose(loaded.serve(ids), expected)
