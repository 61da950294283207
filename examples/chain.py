"""Prunes a trained model, clusters it, trains it for int8, and runs the file in LiteRT."""

import keras
import numpy as np

import weightbook as wb

keras.utils.set_random_seed(0)
x = np.random.normal(size=(5000, 20)).astype("float32")
y = np.argmax(x[:, :4] + np.sin(x[:, 4:8]), axis=1)
(x, test_x), (y, test_y) = np.split(x, [4000]), np.split(y, [4000])


def train(stage, model, rate, epochs):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=50, epochs=epochs, verbose=0)
    print(f"{stage:10} {np.mean(np.argmax(model(test_x), axis=1) == test_y):.1%}")
    return model


model = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(128, "relu", name="first"),
        keras.layers.Dense(128, "relu", name="second"),
        keras.layers.Dense(4, "softmax", name="head"),
    ]
)
train("float", model, 3e-3, epochs=4)

# An epoch has 80 steps. The last third of them is left to recover from the last pruning.
schedule = wb.pruning.PolynomialDecay(0.0, 0.8, begin_step=0, end_step=160, frequency=20)
pruned = train("pruned", wb.pruning.prune_low_magnitude(model, schedule), 3e-3, epochs=3)
# Each step keeps what the earlier ones made, and nothing needs to be stripped in between.
clustered = train("clustered", wb.cluster_weights(pruned, 8), 1e-4, epochs=1)
aware = train("quantized", wb.quantization.quantize_model(clustered), 1e-4, epochs=1)

kernel = wb.clustering.codebooks(aware)["second/kernel"].dense()
print(f"second/kernel has {np.mean(kernel == 0):.0%} zeros, and {len(np.unique(kernel))} values")

# The model has learned the ranges of its activations, so this needs no calibration data.
wb.export.save_litert(aware, "model.tflite", encoding="int8")
print(wb.compare(model, "model.tflite", test_x, test_y, metrics=["accuracy"]))
