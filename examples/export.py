"""Exports a clustered model in three formats, and checks that each file gives its outputs."""

import pathlib
import tempfile

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import weightbook as wb

model = keras.Sequential(
    [keras.Input((256,), name="x"), keras.layers.Dense(512, "relu"), keras.layers.Dense(10)]
)
clustered = wb.cluster_weights(model, 16)
x = np.random.normal(size=(4, 256)).astype("float32")
print(f"In float32 the weights take {4 * model.count_params():,} bytes")

with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)

    wb.export.save_packed(clustered, folder / "model.safetensors")
    loaded = wb.export.load_packed(folder / "model.safetensors")
    np.testing.assert_allclose(loaded(x), clustered(x), atol=1e-5)
    print(f"The packed file agrees, in {(folder / 'model.safetensors').stat().st_size:,} bytes")

    wb.export.save_saved_model(clustered, folder / "saved")
    served = tf.saved_model.load(str(folder / "saved"))
    np.testing.assert_allclose(served.serve(x), clustered(x), atol=1e-5)
    print("The SavedModel agrees")

    wb.export.save_litert(clustered, folder / "model.tflite")
    serve = Interpreter(str(folder / "model.tflite")).get_signature_runner()
    np.testing.assert_allclose(serve(x=x)["output_0"], clustered(x), atol=1e-5)
    print(f"LiteRT agrees, in {(folder / 'model.tflite').stat().st_size:,} bytes")
