"""Trains with a backup and an evaluator: `restarted.py FOLDER [the step at which to die]`."""

import json
import os
import signal
import sys

import keras
import tensorflow as tf

import weightbook as wb
from tests import helpers


def train(folder, fatal_step=None):
    x, y = helpers.normal(11, 6), helpers.normal(11, 2, seed=1)
    keras.utils.set_random_seed(0)
    source = helpers.sequential((6,), keras.layers.Dense(5, "tanh"), keras.layers.Dense(2))
    model = wb.cluster_weights(source, 4)
    model.compile(keras.optimizers.Adam(0.05), "mse")

    def maybe_die(batch, logs):
        if wb.distribute.rank() == 1 and model.optimizer.iterations.numpy() == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    rows = tf.data.Dataset.from_tensor_slices((x, y)).batch(4)
    callbacks = [
        keras.callbacks.BackupAndRestore(os.path.join(folder, "backup")),
        wb.distribute.CheckpointedEvaluator(rows, ["mae"], folder).callback(),
        keras.callbacks.LambdaCallback(on_train_batch_end=maybe_die),
    ]
    history = model.fit(rows, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
    return {
        "epochs": history.epoch,
        "mae": history.history["eval_mae"],
        "y": model(x).numpy().tolist(),
    }


if __name__ == "__main__":
    with wb.distribute.init().scope():
        print(json.dumps(train(sys.argv[1], *map(int, sys.argv[2:]))))
