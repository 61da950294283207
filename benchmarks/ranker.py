"""A ranking model with 26 tables: its steps on one worker and on two, and its deltas.

    python benchmarks/ranker.py --tfra PYTHON

PYTHON is the interpreter of an environment with TFRA: see docs/benchmarks.md. With --checkout, the
weightbook in another folder is measured in the same run.
"""

import argparse
import collections
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import _common
import numpy as np

TABLES, WIDTH, BATCH, VOCABULARY = 26, 16, 1024, 100_000


def make_model(library, tables=TABLES):
    if library == "tfra":
        import tf_keras as keras
        from tensorflow_recommenders_addons import dynamic_embedding as de

        initializer = keras.initializers.RandomUniform(-0.05, 0.05)
        optimizer = de.DynamicEmbeddingOptimizer(keras.optimizers.legacy.Adam())

        def table(name):
            return de.keras.layers.Embedding(WIDTH, initializer=initializer, name=name)
    elif library == "stock":
        import keras

        optimizer = keras.optimizers.Adam()

        def table(name):
            return keras.layers.Embedding(VOCABULARY, WIDTH, name=name)
    else:
        import keras

        import weightbook as wb

        optimizer = wb.embeddings.DynamicEmbeddingOptimizer(keras.optimizers.Adam())

        def table(name):
            return wb.embeddings.DynamicEmbedding(WIDTH, name=name)

    inputs = [keras.Input((), dtype="int64") for _ in range(tables)]
    rows = [table(f"feature{i}")(ids) for i, ids in enumerate(inputs)]
    rows = keras.layers.Concatenate()(rows) if tables > 1 else rows[0]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(64, "relu")(rows)))
    model.compile(optimizer, "mse")
    return keras, model


def time_fit(keras, model, steps):
    """The first step in seconds, and the median of the later half in milliseconds."""
    import tensorflow as tf

    weights = np.arange(1, VOCABULARY + 1) ** -1.05
    ids = np.random.default_rng(0).choice(
        VOCABULARY, (TABLES, steps, BATCH), p=weights / weights.sum()
    )
    data = tf.data.Dataset.from_tensor_slices((tuple(ids), (ids[0] % 2).astype("float32")))
    times, losses = [time.perf_counter()], []

    def record(batch, logs):
        times.append(time.perf_counter())
        losses.append(float(logs["loss"]))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    model.fit(data, verbose=0, callbacks=[callback])
    if not losses[-1] < losses[0] * (0.8 if steps >= 100 else 1):  # A dozen steps gain little.
        raise RuntimeError("The model did not learn.")
    return {"first": times[1] - times[0], "step": 1000 * np.median(np.diff(times)[steps // 2 :])}


def on_one_worker(library):
    return time_fit(*make_model(library), steps=12 if library == "stock" else 200)


def as_worker():
    import weightbook as wb

    with wb.distribute.init().scope():
        keras, model = make_model("weightbook")
    result = time_fit(keras, wb.distribute.prepare(model), steps=100)
    if wb.distribute.rank() == 0:
        pathlib.Path(os.environ["RESULT"]).write_text(json.dumps(result))


def on_two_workers(**environment):
    with tempfile.TemporaryDirectory() as folder:
        result = pathlib.Path(folder, "result.json")
        launch = "-m", "_weightbook_main", "launch", "-n2", os.path.abspath(__file__), "--worker"
        environment = {**os.environ, **environment, "RESULT": str(result)}
        subprocess.run([sys.executable, *launch], env=environment, capture_output=True, check=True)
        return json.loads(result.read_text())


def deltas(count, tables):
    """The milliseconds and megabytes of each save and update, for `count` rows in all."""
    import tensorflow as tf

    import weightbook as wb

    rng = np.random.default_rng(0)
    model, served = (make_model("weightbook", tables)[1] for _ in range(2))
    layers = [model.get_layer(f"feature{i}") for i in range(tables)]
    keys = rng.integers(2**62, size=(tables, count // tables))
    for layer, own in zip(layers, keys, strict=True):
        layer.assign(own, rng.normal(size=(len(own), WIDTH)))
    model.train_on_batch(list(keys[:, :8]), np.ones(8))  # So that a checkpoint has the slots.
    costs = collections.defaultdict(list)

    def timed(name, function, *arguments, **options):
        start = time.perf_counter()
        function(*arguments, **options)
        seconds, path = time.perf_counter() - start, arguments[-1]
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        costs[name].append((1000 * seconds, size / 1e6))

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "delta")
        for _ in range(3):
            timed("save a checkpoint", tf.train.Checkpoint(model).write, path.with_name("ckpt"))
            timed("save a full delta", wb.embeddings.save_delta, model, path, full=True)
            timed("apply it", wb.embeddings.apply_delta, served, path)
        frozen = wb.embeddings.cluster_table(served)
        for _ in range(7):
            for layer, own in zip(layers, keys, strict=True):
                chosen = rng.permutation(own)[: len(own) // 100]
                layer.assign(chosen, 0.9 * layer(chosen))
            timed("save a delta of 1%", wb.embeddings.save_delta, model, path)
            timed("apply that", wb.embeddings.apply_delta, served, path)
            timed("apply that to clustered tables", wb.embeddings.apply_delta, frozen, path)
    if not np.array_equal(served(x := list(keys[:, :999])), model(x)):
        raise RuntimeError("The served model differs.")
    return [(name, *np.median(each, 0)) for name, each in costs.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tfra", metavar="PYTHON", help="a Python that has TFRA")
    parser.add_argument("--checkout", help="a folder with another version of weightbook")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each median")
    parser.add_argument("--keys", type=int, default=10**6, help="for the deltas")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return as_worker()
    _common.print_machine()

    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    runs = {
        "keras.layers.Embedding": lambda: _common.in_process(on_one_worker, "stock"),
        "weightbook": lambda: _common.in_process(on_one_worker, "weightbook"),
        "weightbook, two workers": on_two_workers,
    }
    if arguments.tfra:
        peer = {"python": arguments.tfra, "TF_USE_LEGACY_KERAS": "1"}
        runs["TFRA"] = lambda: _common.in_process(on_one_worker, "tfra", **peer)
    if other := arguments.checkout:
        runs[other] = lambda: _common.in_process(on_one_worker, "weightbook", PYTHONPATH=other)
    # In turns, so that a slow spell affects them all.
    rounds = [{name: run() for name, run in runs.items()} for _ in range(arguments.rounds)]
    _common.print_header(
        "Tables", "First step, s", "Against stock", "Step, ms", "Against weightbook"
    )
    for name in runs if rounds else ():
        cells = []
        for field, base in ("first", "keras.layers.Embedding"), ("step", "weightbook"):
            own, others = ([each[n][field] for each in rounds] for n in (name, base))
            ratio = statistics.median(own) / statistics.median(others)
            cells += [_common.median_and_range(own, ".1f"), f"{ratio:.2f}"]
        _common.print_row(name, *cells)

    for tables in (1, TABLES) if arguments.keys else ():
        _common.print_header(f"{arguments.keys:,} rows in {tables} tables", "ms", "MB")
        for name, ms, megabytes in _common.in_process(deltas, arguments.keys, tables):
            _common.print_row(name, f"{ms:.0f}", f"{megabytes:.2f}")


if __name__ == "__main__":
    main()
