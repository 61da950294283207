"""Files with several endpoints that share their weights, and the account of each weight."""

import contextlib
import io

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal, sequential

X, Z = normal(40, 256), normal(40, 128, seed=1)
DATA = {"encode": X, "decode": Z, "both": X}


def autoencoder(compress):
    """The compressed model, its endpoints, and what each gives for `DATA`."""
    encoder = keras.Sequential([keras.Input((256,), name="x"), layers.Dense(128)], name="encoder")
    model = compress(sequential((256,), encoder, layers.Dense(256, "tanh", name="decoder")))
    decoder = model.get_layer("decoder")
    endpoints = {
        "encode": model.get_layer("encoder"),
        "decode": (lambda z: {"x": decoder(z)}, [tf.TensorSpec([None, 128], name="z")]),
        "both": model,
    }
    return model, endpoints, {"encode": model.layers[0](X), "decode": decoder(Z), "both": model(X)}


def on_grids(model):
    return wb.compress(model, bits=4, runtime="litert", activations="int8")


def clustered(model):
    return wb.cluster_weights(model, 16)


WAYS = (
    ("grids", on_grids, {}),
    ("clusters", clustered, {}),
    ("static", on_grids, {"activations": "int8", "calibration_data": DATA}),
)
# Both kernels, at 4 bits. A second copy of either would take half as much again.
BYTES = 128 * 256


class EndpointsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "model"

    @parameterized.named_parameters(*WAYS)
    def test_each_tensor_has_a_name_of_its_own(self, compress, options):
        """ai-edge-quantizer refuses any other file."""
        model, endpoints, _ = autoencoder(compress)
        wb.export.save_litert(model, self.path, endpoints=endpoints, **options)
        file = schema.ModelT.InitFromPackedBuf(self.path.read_bytes(), 0)
        names = [x.name for subgraph in file.subgraphs for x in subgraph.tensors]
        self.assertTrue(all(names))
        self.assertCountEqual(names, set(names))

    @parameterized.named_parameters(*WAYS)
    def test_litert_has_a_signature_for_each(self, compress, options):
        model, endpoints, expected = autoencoder(compress)
        report = wb.export.save_litert(model, self.path, endpoints=endpoints, **options)
        keys = wb.clustering.codebooks(model)
        runtimes.assert_compressed(self, self.path, keys, keys if compress is on_grids else ())
        interpreter = Interpreter(str(self.path))
        self.assertCountEqual(interpreter.get_signature_list(), endpoints)
        self.assertEqual(interpreter.get_signature_list()["decode"]["outputs"], ["x"])
        for name in "decode", "both", "encode":
            serve = interpreter.get_signature_runner(name)
            (y,) = serve(**dict.fromkeys(serve.get_input_details(), DATA[name])).values()
            self.assertLess(runtimes.error(y, expected[name]), 0.04)
        self.assertLess(report.file_bytes, 1.45 * BYTES)

    @parameterized.named_parameters(*WAYS)
    def test_onnx_has_a_model_for_each(self, compress, options):
        model, endpoints, expected = autoencoder(compress)
        for _ in range(1 + (not options)):  # It replaces its own folder.
            report = wb.export.save_onnx(model, self.path, endpoints=endpoints, **options)
        keys = wb.clustering.codebooks(model)
        runtimes.assert_compressed(self, self.path, keys, keys if compress is on_grids else ())
        for name in endpoints:
            (y,) = runtimes.run_onnx(self.path / f"{name}.onnx", DATA[name]).values()
            self.assertLess(runtimes.error(y, expected[name]), 0.04)
        self.assertLess((self.path / "weights.bin").stat().st_size, 1.1 * BYTES)
        self.assertEqual(report.file_bytes, sum(p.stat().st_size for p in self.path.iterdir()))

    def test_a_saved_model_has_a_function_for_each(self):
        model, endpoints, expected = autoencoder(clustered)
        wb.export.save_saved_model(model, self.path, endpoints=endpoints)
        runtimes.assert_saved_model_compressed(self, self.path)
        loaded = tf.saved_model.load(str(self.path))
        self.assertAllClose(loaded.encode(X), expected["encode"], atol=1e-5)
        self.assertAllClose(loaded.signatures["decode"](z=Z)["x"], expected["decode"], atol=1e-5)

    def test_bad_endpoints(self):
        model, endpoints, _ = autoencoder(clustered)
        self.path.mkdir()
        (self.path / "notes.txt").write_text("mine")
        with self.assertRaisesRegex((OSError, ValueError), "an export with these endpoints"):
            wb.export.save_onnx(model, self.path, endpoints=endpoints)
        self.assertEqual((self.path / "notes.txt").read_text(), "mine")
        for options, message in [
            ({"endpoints": {"a b": model}}, "letters, digits"),
            ({"endpoints": {"f": lambda x: x}}, "a pair of a function and"),
            ({"endpoints": {"f": autoencoder(clustered)[0]}}, "which is no weight of"),
            ({"endpoints": {"serving_default": autoencoder(clustered)[0]}}, "is no weight of"),
            ({"calibration_data": X}, "must be a dict whose keys"),
            ({"calibration_data": {"both": X}, "encoding": "int8"}, "for decode too"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                wb.export.save_litert(model, self.path / "a", **{"endpoints": endpoints} | options)

    @parameterized.parameters(wb.export.save_litert, wb.export.save_onnx)
    def test_the_report_accounts_for_every_weight_and_the_steps_are_shown(self, save):
        x, names = keras.Input((128,)), ("grid", "plain", "twin", "spare")
        grid, plain, twin, spare = (layers.Dense(128, name=name) for name in names)
        model = keras.Model(x, [twin(plain(grid(x))), spare(x)])
        twin.kernel.assign(grid.kernel)  # Equal values do not make it the same weight.
        small = wb.compress(model, bits=8, runtime="litert", overrides={"plain": None})
        head = keras.Model(small.input, small.outputs[0])
        with contextlib.redirect_stdout(printed := io.StringIO()):
            report = save(small, self.path, endpoints={"head": head}, progress=True)
        states = {key: (each.state, each.bits) for key, each in report.weights.items()}
        expected = {f"{name}/bias": ("constant", 32) for name in names[:3]}
        expected |= {"grid/kernel": ("integer", 8), "twin/kernel": ("integer", 8)}
        expected |= {"spare/kernel": ("unused", 0), "spare/bias": ("unused", 0)}
        self.assertEqual(states, expected | {"plain/kernel": ("float", 32)})
        self.assertEqual(report.weights["plain/kernel"].reason, "not compressed")
        self.assertLess(report.file_bytes, 128 * 128 * (4 + 1.5))
        self.assertRegex(printed.getvalue(), "(?s)Tracing.*Converting.*Writing.*Checking")
        self.assertTrue(np.isfinite(report.error))


if __name__ == "__main__":
    tf.test.main()
