"""Clusters a trained model, fine-tunes it, and turns it back into a plain Keras model."""

import keras
import numpy as np

import weightbook as wb

keras.utils.set_random_seed(0)
x = np.random.normal(size=(2048, 20)).astype("float32")
y = np.sin(x[:, :2]).sum(axis=1)

model = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(64, "relu", name="hidden"),
        keras.layers.Dense(1, name="head"),
    ]
)
model.compile(keras.optimizers.Adam(1e-2), "mse")
model.fit(x, y, epochs=10, verbose=0)
print(f"float       {model.evaluate(x, y, verbose=0):.4f}")

# Each kernel gets 4 distinct values. The last one is small and sensitive, so it gets 16.
clustered = wb.cluster_weights(model, 4, overrides={"head": {"number_of_clusters": 16}})
clustered.compile(keras.optimizers.Adam(1e-4), "mse")
print(f"clustered   {clustered.evaluate(x, y, verbose=0):.4f}")
clustered.fit(x, y, epochs=5, verbose=0)
print(f"fine-tuned  {clustered.evaluate(x, y, verbose=0):.4f}")

print(wb.clustering.report(clustered))
stripped = wb.strip_clustering(clustered)
print("The values of hidden/kernel:", np.unique(stripped.get_layer("hidden").kernel))
