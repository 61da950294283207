"""Fine-tunes a clustered model on every GPU, or on two logical CPUs without two GPUs."""

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb

devices = None
if len(tf.config.list_physical_devices("GPU")) < 2:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    devices = ["CPU:0", "CPU:1"]
strategy = tf.distribute.MirroredStrategy(devices)

x = np.random.normal(size=(1024, 20)).astype("float32")
y = np.sin(x[:, :2]).sum(axis=1)
model = keras.Sequential(
    [keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
)

with strategy.scope():
    clustered = wb.cluster_weights(model, 16)
    clustered.compile("adam", "mse", jit_compile=False)
    clustered.fit(x, y, batch_size=64, epochs=3, verbose=2)

for key, codebook in wb.clustering.codebooks(clustered).items():
    print(f"{key}: {codebook.bits} bits a weight, {codebook.nbytes} bytes")
stripped = wb.strip_clustering(clustered)
