"""Evaluates in forked processes, each of which a SIGKILL ends at a point further on.

The points are each batch, and before and after each call that changes a file. It prints what
each process did, and what a second one then did to finish. Importing TensorFlow takes longer
than all of that, hence the forks.
"""

import itertools
import json
import os
import signal
import sys
import warnings

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb

BATCHES, SAVE_EVERY = 5, 2
X = np.arange(BATCHES * 2 - 1, dtype="float32")[:, None]


def evaluate(folder, fatal):
    points = itertools.count()

    def point(name):
        if next(points) == fatal:
            print(json.dumps({"killed at": name}), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def with_points(function, name):
        def watched(*args, **kwargs):
            point(f"before {name}")
            result = function(*args, **kwargs)
            point(f"after {name}")
            return result

        return watched

    def seen(x):
        print(json.dumps({"batch": int(x[0, 0]) // 2}), flush=True)
        point("batch")
        return x

    os.replace = with_points(os.replace, "replace")
    tf.io.gfile.remove = with_points(tf.io.gfile.remove, "remove")
    spy = keras.layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(seen, [x], x.dtype), x.shape)
    )
    model = keras.Sequential([keras.Input((1,)), spy])
    rows = tf.data.Dataset.from_tensor_slices((X, np.zeros_like(X))).batch(2)

    warnings.filterwarnings("error", ".*afresh")
    results = wb.distribute.CheckpointedEvaluator(rows, ["mse"], folder, SAVE_EVERY).evaluate(
        model, 3
    )
    print(
        json.dumps({"results": results, "files": os.listdir(f"{folder}/eval/step_3")}), flush=True
    )


def forked(*arguments):
    """Whether the process was killed."""
    if not (child := os.fork()):
        evaluate(*arguments)
        os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    for fatal in itertools.count():
        folder = os.path.join(sys.argv[1], str(fatal))
        if not forked(folder, fatal):
            break
        forked(folder, None)
