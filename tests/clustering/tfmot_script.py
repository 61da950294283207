"""A tfmot script that runs on either library. Only its imports differ.

Usage: tfmot_script.py (tfmot | weightbook) OUTPUT.npz
"""

import inspect
import itertools
import sys

import numpy as np
import tensorflow as tf

if sys.argv[1] == "tfmot":
    import tf_keras as keras
    from tensorflow_model_optimization.python.core.api.clustering import keras as clustering
    from tensorflow_model_optimization.python.core.clustering.keras.cluster_config import (
        GradientAggregation,
    )
    from tensorflow_model_optimization.python.core.clustering.keras.experimental import cluster
else:
    import keras

    from weightbook import clustering
    from weightbook.clustering import GradientAggregation
    from weightbook.clustering import experimental as cluster

rng = np.random.default_rng(0)
x = rng.normal(size=(8, 6, 6, 3)).astype("float32")
results = {}


def source(sparse):
    layers = keras.layers
    stack = layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), layers.Dense(5)
    model = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    rng = np.random.default_rng(1)
    weights = [rng.normal(0, 0.3, w.shape) for w in model.weights]
    model.set_weights([w * (np.abs(w) > 0.2) if sparse else w for w in weights])
    return model


def record(name, model):
    """Records the outputs, and the effect of the gradients on the stripped model."""
    with tf.GradientTape() as tape:
        results[f"{name} outputs"] = outputs = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(outputs))
    variables = model.trainable_weights
    gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, variables)]
    centroids = [(v, g) for v, g in zip(variables, gradients, strict=True) if "centroids" in v.name]
    for i, (values, gradient) in enumerate(centroids):
        # tfmot trains the zero centroid and then resets it, where weightbook has none.
        values, gradient = np.ravel(values), np.ravel(gradient)
        order = np.argsort(values[values != 0], kind="stable")
        results[f"{name} centroids {i}"] = values[values != 0][order]
        results[f"{name} centroid gradient {i}"] = gradient[values != 0][order]
    for variable, gradient in zip(variables, gradients, strict=True):
        if "centroids" not in variable.name:
            results[f"{name} gradient {tuple(variable.shape)}"] = gradient
        variable.assign_sub(0.002 * gradient)
    results[f"{name} outputs after a step"] = model(x)
    results[f"{name} stripped outputs"] = clustering.strip_clustering(model)(x)


Init = clustering.CentroidInitialization
for init, aggregation in itertools.product(
    [Init.LINEAR, Init.DENSITY_BASED, Init.KMEANS_PLUS_PLUS], GradientAggregation
):
    model = clustering.cluster_weights(
        source(sparse=False), 6, init, cluster_gradient_aggregation=aggregation
    )
    record(f"{init.name} {aggregation.name}", model)

sparse = cluster.cluster_weights(source(sparse=True), 7, Init.LINEAR, True)
record("sparse", sparse)

convolution, *rest = source(sparse=False).layers
convolution = clustering.cluster_weights(convolution, 4, Init.LINEAR, cluster_per_channel=True)
record("per channel", keras.Sequential([keras.Input(x.shape[1:]), convolution, *rest]))

with clustering.cluster_scope():
    rebuilt = type(sparse).from_config(sparse.get_config())
    results["rebuilt output shape"] = rebuilt(x).shape

arguments = [
    f"{name}({parameter.name}, {i})"
    for name in dir(clustering)
    if name.startswith(("cluster", "strip", "Cluster")) and callable(getattr(clustering, name))
    for i, parameter in enumerate(inspect.signature(getattr(clustering, name)).parameters.values())
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
]
names = [name for name in dir(clustering) if not name.startswith("_")]
np.savez(sys.argv[2], api=names + arguments + [init.value for init in Init], **results)
