"""Compresses a trained model to 12 kB without training, and measures the accuracy lost."""

import os

import keras
import numpy as np

import weightbook as wb

keras.utils.set_random_seed(0)
x = np.random.normal(size=(3000, 20)).astype("float32")
y = np.argmax(x[:, :4] + np.sin(x[:, 4:8]), axis=1)

model = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(128, "relu", name="first"),
        keras.layers.Dense(128, "relu", name="second"),
        keras.layers.Dense(4, "softmax", name="head"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x[:2000], y[:2000], epochs=5, verbose=0)

# Calibration needs typical inputs, but no labels.
clustered = wb.compress(model, target_bytes=12_000, calibration_data=x[:512])
print(wb.compression.plan_of(clustered))
# Judge the result on data that was not used for calibration.
print(wb.compare(model, clustered, x[2000:], y[2000:]))

wb.export.save_packed(clustered, "model.safetensors")
print(f"The packed file takes {os.path.getsize('model.safetensors'):,} bytes.")
