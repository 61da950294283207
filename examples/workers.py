"""Clusters the Fashion-MNIST CNN on several workers, evaluates each epoch, and exports it.

    weightbook launch -n 2 examples/workers.py             on this machine
    python examples/workers.py                             alone, or on each host with TF_CONFIG
    srun --cpus-per-task 8 python examples/workers.py      or mpirun, or torchrun
    python examples/workers.py --cluster kubernetes        in each pod of an indexed Job

If the run is killed, the same command resumes it, with any number of workers.
"""

import argparse
import gzip
import importlib.resources
import os
import pathlib

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb


def resolver(cluster):
    resolvers = tf.distribute.cluster_resolver
    if cluster == "kubernetes":
        pods = resolvers.KubernetesClusterResolver({"worker": ["job-name=weightbook"]})
        # The resolver sorts the pods by name. With up to ten pods, that is the Job's own order.
        pods.task_type, pods.task_id = "worker", int(os.environ["JOB_COMPLETION_INDEX"])
        return pods
    return None


def rows(folder, name):
    def read(kind, header):
        data = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, "uint8", offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255)
    return tf.data.Dataset.from_tensor_slices((images, read("labels-idx1", 8).astype("int32")))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--cluster", choices=["kubernetes"], help="default: TF_CONFIG or a launcher")
parser.add_argument("--output", type=pathlib.Path, default="workers-run", help="a shared folder")
sample = importlib.resources.files("weightbook") / "cli" / "data"
parser.add_argument("--data", type=pathlib.Path, default=sample, help="Fashion-MNIST's .gz files")
arguments = parser.parse_args()

strategy = wb.distribute.init(resolver(arguments.cluster))
# Every worker reads the same global batches, and trains on its share of each.
train = rows(arguments.data, "train").shuffle(10_000, seed=0).batch(128)
test = rows(arguments.data, "t10k").batch(128)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def fit(model, name, epochs, learning_rate):
    with strategy.scope():
        model.compile(keras.optimizers.Adam(learning_rate), loss)
    evaluator = wb.distribute.CheckpointedEvaluator(test, ["accuracy"], arguments.output, name=name)
    backup = keras.callbacks.BackupAndRestore(
        arguments.output / name / "backup", delete_checkpoint=False
    )
    callbacks = [backup, evaluator.callback()]
    talks = wb.distribute.rank() == 0
    model.fit(train, epochs=epochs, shuffle=False, callbacks=callbacks, verbose=2 * talks)
    return evaluator.evaluate(model, model.optimizer.iterations)["accuracy"]


with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, "relu"),
            keras.layers.Dense(10),
        ]
    )
before = fit(wb.distribute.prepare(model), "float", 2, 3e-3)

clustered = wb.cluster_weights(model, 16)
after = fit(clustered, "clustered", 1, 3e-4)

path = arguments.output / "model.safetensors"
wb.export.save_packed(clustered, path)  # Every worker calls this, and only the first writes.
if wb.distribute.rank() == 0:
    print(
        f"On {wb.distribute.size()} replicas: accuracy {before:.3f} in float32, and {after:.3f} "
        f"in the {path.stat().st_size:,} bytes of {path}"
    )
