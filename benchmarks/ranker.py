"""A ranking model with 26 tables: its steps on one worker and on two, and its deltas.

    python benchmarks/ranker.py --tfra PYTHON

PYTHON is the interpreter of an environment with TFRA: see docs/benchmarks.md. With --checkout, the
weightbook in another folder is measured in the same run.
"""

import argparse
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


def make_model(library):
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

    inputs = [keras.Input((), dtype="int64") for _ in range(TABLES)]
    rows = keras.layers.Concatenate()([table(f"feature{i}")(ids) for i, ids in enumerate(inputs)])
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
    if not losses[-1] < 0.8 * losses[0]:
        raise RuntimeError("The model did not learn.")
    return {"first": times[1] - times[0], "step": 1000 * np.median(np.diff(times)[steps // 2 :])}


def on_one_worker(library):
    return time_fit(*make_model(library), steps=20 if library == "stock" else 200)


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


def deltas(count):
    """Rows for a table of what each save and load costs, once 1% of `count` rows have changed."""
    import tensorflow as tf

    import weightbook as wb

    rng, (_, model), (_, served) = np.random.default_rng(0), *map(make_model, ["weightbook"] * 2)
    tables = [model.get_layer(f"feature{i}") for i in range(TABLES)]
    keys = rng.integers(2**62, size=(TABLES, count // TABLES))
    for table, own in zip(tables, keys, strict=True):
        table.assign(own, rng.normal(size=(len(own), WIDTH)))
    model.train_on_batch(list(keys[:, :8]), np.ones(8))  # So that a checkpoint has the slots.
    costs = {}

    def timed(name, function, path):
        start = time.perf_counter()
        function(path)
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        costs.setdefault(name, []).append((1000 * seconds, size / 1e6))

    with tempfile.TemporaryDirectory() as folder:
        path, frozen = pathlib.Path(folder, "delta"), wb.embeddings.cluster_table(model)
        for _ in range(5):
            timed("a checkpoint", tf.train.Checkpoint(model).write, path.with_name("ckpt"))
            for kind in "a full delta", "a delta of 1%":
                for table, own in zip(tables, keys, strict=True):
                    table.assign(
                        chosen := rng.permutation(own)[: len(own) // 100], table(chosen) * 0.9
                    )
                timed(
                    kind,
                    lambda p, k=kind: wb.embeddings.save_delta(model, p, full="full" in k),
                    path,
                )
                for name, target in ("dynamic", served), ("clustered", frozen):
                    apply = lambda p, target=target: wb.embeddings.apply_delta(target, p)  # noqa: E731
                    timed(f"applying {kind} to {name} tables", apply, path)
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

    _common.print_header(f"With {arguments.keys:,} rows", "ms", "MB")
    for name, ms, megabytes in _common.in_process(deltas, arguments.keys) if arguments.keys else ():
        _common.print_row(name, f"{ms:.0f}", f"{megabytes:.2f}")


if __name__ == "__main__":
    main()
