"""A tfmot script for pruning and quantizers that runs on either library. Only its imports differ.

Usage: tfmot_script.py (tfmot | weightbook) OUTPUT.npz
"""

import inspect
import itertools
import sys

import numpy as np
import tensorflow as tf

if sys.argv[1] == "tfmot":
    import tf_keras as keras
    from tensorflow_model_optimization.python.core.api.quantization import keras as quantization
    from tensorflow_model_optimization.python.core.api.sparsity import keras as pruning
else:
    import keras

    from weightbook import pruning, quantization

rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, 24, 8)).astype("float32")
results = {}

names = [name for name in dir(quantization) if name.startswith("quantize_")]
public = [getattr(quantization, name) for name in [*names, "QuantizeConfig"]]
public += [
    value for module in (pruning, quantization.quantizers) for value in vars(module).values()
]
results["api"] = [
    f"{value.__name__} {position} {name}"
    for value in public
    if inspect.isclass(value) or inspect.isfunction(value)
    for position, (name, parameter) in enumerate(inspect.signature(value).parameters.items())
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
] + [
    f"{v.__name__}.{m}"
    for v in public
    if inspect.isclass(v) and not issubclass(v, keras.callbacks.Callback)
    for m in dir(v)
    if m[0] != "_"
]

schedule = pruning.PolynomialDecay(0.2, 0.75, begin_step=1, end_step=5, frequency=2)
results["schedule"] = [np.array(schedule(tf.constant(step, tf.int64)), float) for step in range(8)]
for name, options in {
    "values": {},
    "blocks": {"block_size": (2, 4), "block_pooling_type": "MAX"},
    "m by n": {"sparsity_m_by_n": (2, 4)},
}.items():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8)])
    model.set_weights([rng.normal(size=w.shape) for w in model.get_weights()])
    pruned = pruning.prune_low_magnitude(model, schedule, **options)
    pruned.compile(keras.optimizers.SGD(0.05), "mse")
    pruned.fit(x, y, 4, shuffle=False, verbose=0, callbacks=[pruning.UpdatePruningStep()])
    results[f"kernel pruned by {name}"] = pruning.strip_pruning(pruned).get_weights()[0]

for name, per_axis, symmetric, narrow in itertools.product(
    ["LastValue", "MovingAverage", "AllValues"], *[[False, True]] * 3
):
    if name == "LastValue" or not per_axis:
        cls = getattr(quantization.quantizers, f"{name}Quantizer")
        quantizer = cls(4, per_axis, symmetric, narrow)
        weights = quantizer.build(tf.TensorShape(x.shape), "x", keras.layers.Layer())
        calls = (x, True), (2 * y, True), (x, False)
        outputs = [quantizer(tf.constant(z), training, weights) for z, training in calls]
        results[f"{name} {per_axis} {symmetric} {narrow}"] = outputs

np.savez(sys.argv[2], **results)
