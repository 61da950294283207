"""A ranking model with 26 tables: its steps on one worker and on two, and its deltas.

    python benchmarks/ranker.py --tfra PYTHON

PYTHON is the interpreter of an environment with TFRA: see docs/benchmarks.md. With --checkout, the
weightbook in another folder is measured in the same run.
"""

import functools
import os
import pathlib
import tempfile

import _common
import _models
import _processes
import _timing
import numpy as np
from _common import size

WIDTH, BATCH, VOCABULARY = 16, 1024, 100_000


def table_count():
    return size(26, tiny=2)


def make_model(library, tables):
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

    steps, losses = size(steps, tiny=8), []
    ids = _models.zipf(VOCABULARY, (table_count(), steps, BATCH), seed=0)
    data = tf.data.Dataset.from_tensor_slices((tuple(ids), (ids[0] % 2).astype("float32")))
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append(float(logs["loss"]))
    )
    seconds = _timing.step_seconds(keras, model, data, callbacks=[record])
    if not losses[-1] < losses[0] * (0.8 if steps >= 100 else 1):  # A dozen steps gain little.
        raise RuntimeError("The model did not learn.")
    return {"first": seconds[0], "step": 1000 * _timing.median(seconds[steps // 2 :])}


def on_one_worker(library):
    return time_fit(*make_model(library, table_count()), steps=12 if library == "stock" else 200)


def as_worker():
    import weightbook as wb

    with wb.distribute.init().scope():
        keras, model = make_model("weightbook", table_count())
    result = time_fit(keras, wb.distribute.prepare(model), steps=100)
    return result if wb.distribute.rank() == 0 else None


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
    save, apply = wb.embeddings.save_delta, wb.embeddings.apply_delta

    def timed(function, *arguments, **options):
        seconds, path = _timing.seconds(function, *arguments, **options), arguments[-1]
        total = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        return 1000 * seconds, total / 1e6

    def in_full(path):
        return {
            "save a checkpoint": timed(tf.train.Checkpoint(model).write, path.with_name("ckpt")),
            "save a full delta": timed(save, model, path, full=True),
            "apply it": timed(apply, served, path),
        }

    def in_part(path, frozen):
        for layer, own in zip(layers, keys, strict=True):
            chosen = rng.permutation(own)[: len(own) // 100]
            layer.assign(chosen, 0.9 * layer(chosen))
        return {
            "save a delta of 1%": timed(save, model, path),
            "apply that": timed(apply, served, path),
            "apply that to clustered tables": timed(apply, frozen, path),
        }

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "delta")
        costs = _timing.repeat(lambda: in_full(path), size(3, tiny=1))
        frozen = wb.embeddings.cluster_table(served)
        costs |= _timing.repeat(lambda: in_part(path, frozen), size(7, tiny=1))
    if not np.array_equal(served(x := list(keys[:, :999])), model(x)):
        raise RuntimeError("The served model differs.")
    return [(name, *map(_timing.median, zip(*each, strict=True))) for name, each in costs.items()]


def main():
    parser = _common.parser(__doc__.splitlines()[0])
    parser.add_argument("--tfra", metavar="PYTHON", help="a Python that has TFRA")
    parser.add_argument("--checkout", help="a folder with another version of weightbook")
    parser.add_argument(
        "--rounds", type=int, default=size(3, tiny=1), help="processes for each median"
    )
    parser.add_argument("--keys", type=int, default=size(10**6, tiny=2000), help="for the deltas")
    arguments = parser.parse_args()
    _common.print_machine()

    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    alone = functools.partial(_processes.in_process, on_one_worker)
    runs = {
        "keras.layers.Embedding": lambda: alone("stock"),
        "weightbook": lambda: alone("weightbook"),
        "weightbook, two workers": lambda: _processes.on_workers(2, as_worker),
    }
    if arguments.tfra:
        runs["TFRA"] = lambda: _processes.in_tfra(arguments.tfra, on_one_worker, "tfra")
    if other := arguments.checkout:
        runs[other] = lambda: alone("weightbook", PYTHONPATH=other)
    results = _timing.take_turns(runs, arguments.rounds)
    _common.print_header(
        "Tables", "First step, s", "Against stock", "Step, ms", "Against weightbook"
    )
    for name in runs if arguments.rounds else ():
        cells = []
        for field, base in ("first", "keras.layers.Embedding"), ("step", "weightbook"):
            own = results[name][field]
            cells += [_timing.spread(own, ".1f"), _timing.ratio(own, results[base][field])]
        _common.print_row(name, *cells)

    for tables in (1, table_count()) if arguments.keys else ():
        _common.print_header(f"{arguments.keys:,} rows in {tables} tables", "ms", "MB")
        for name, ms, megabytes in _processes.in_process(deltas, arguments.keys, tables):
            _common.print_row(name, f"{ms:.0f}", f"{megabytes:.2f}")


if __name__ == "__main__":
    main()
