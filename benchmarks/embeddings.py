"""Speed and memory of dynamic embeddings, beside TFRA's and as the table grows.

    python benchmarks/embeddings.py --tfra PYTHON

TFRA 0.8.1 needs an environment of its own, and PYTHON is its interpreter. docs/benchmarks.md says
how to make it. Without --tfra, only weightbook is measured.
"""

import functools
import os
import tempfile

import _common
import _models
import _processes
import _timing
import numpy as np
from _common import size

BATCH = 8192
# What `compare` measures, and how each is printed.
FIELDS = {"step": ".2f", "lookup": ".2f", "grow": ".1f", "held": ".0f", "peak": ".0f"}


def make_keys(count, kind="random"):
    if kind == "multiples":  # Keys with equal low bits are the worst case for a weak hash.
        return np.random.default_rng(0).permutation(count) * 2**32
    return np.random.default_rng(0).integers(-(2**63), 2**63 - 1, count)


def zipf_batches(keys):
    return keys[_models.zipf(len(keys), (size(300, tiny=9), BATCH), seed=1)]


def functions(library, width, rowwise=False, **options):
    """Returns a table, a tf.function that trains it with Adam, and one that looks ids up."""
    import tensorflow as tf

    if library == "tfra":
        from tensorflow_recommenders_addons import dynamic_embedding as de

        initializer = tf.keras.initializers.RandomUniform(-0.05, 0.05)
        layer = de.keras.layers.Embedding(width, initializer=initializer, name="table")
        optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adam(1e-2))
    else:
        import keras

        import weightbook as wb

        layer = wb.embeddings.DynamicEmbedding(width, name="table", **options)
        inner = wb.embeddings.RowwiseAdagrad(0.1) if rowwise else keras.optimizers.Adam(1e-2)
        optimizer = wb.embeddings.DynamicEmbeddingOptimizer(inner)
    compiled = tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])

    @compiled
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.reduce_sum(layer(ids), 1) - 1))
        variables = layer.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    return layer, step, compiled(lambda ids: layer(ids))


def size_of(layer):
    return int(layer.params.size()) if hasattr(layer, "params") else layer.size()


def grow(step, keys):
    for i in range(0, len(keys), BATCH):
        step(keys[i : i + BATCH])


def median_ms(function, batches):
    times = [_timing.seconds(function, batch) for batch in batches]
    return 1000 * _timing.median(times[len(times) // 10 :])  # The first tenth is a warm-up.


def resident():
    _common.release_free_memory()
    return _common.memory_mb("VmRSS")


def own_memory():
    """Without mapped files."""
    _common.release_free_memory()
    return _common.memory_mb("RssAnon")


def compare(library, width, count, kind="random", options=None):
    import tensorflow as tf

    keys = make_keys(count, kind)
    batches = [tf.constant(batch) for batch in zipf_batches(keys)]
    layer, step, lookup = functions(library, width, **options or {})
    for _ in range(3):
        step(keys[:BATCH]), lookup(keys[:BATCH])
    before = resident(), own_memory()
    _common.reset_peak_memory()
    seconds = _timing.seconds(grow, step, keys)
    added = count - BATCH
    peak, held = 1e6 * np.subtract((_common.memory_mb(), own_memory()), before) / added
    first = float(step(batches[0]))
    step_ms, lookup_ms = median_ms(step, batches), median_ms(lookup, batches)
    if size_of(layer) != count or not float(step(batches[0])) < first:
        raise RuntimeError("The table did not take every key, or did not learn.")
    return {"step": step_ms, "lookup": lookup_ms, "held": held, "peak": peak, "grow": seconds}


def fixed_table(width, count):
    """`compare` for FBGEMM's table, which has a fixed size and takes row numbers for its ids."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
    )
    rows, offsets = np.random.default_rng(0).permutation(count), torch.arange(BATCH + 1)
    batches = list(torch.from_numpy(zipf_batches(rows)))

    def step(ids):
        (loss := (table(ids, offsets).sum(1) - 1).square().mean()).backward()
        return loss.item()

    first, step_ms = step(batches[0]), median_ms(step, batches)
    if not step(batches[0]) < first:
        raise RuntimeError("The table did not learn.")
    with torch.no_grad():
        return {"step": step_ms, "lookup": median_ms(lambda ids: table(ids, offsets), batches)}


def beyond_memory(directory, gigabytes):
    """Grows a table of width 128 with Adam to this size. Run it under a limit on its memory."""
    keys = make_keys(int(gigabytes * 1e9 / (3 * 4 * 128)))
    layer, step, lookup = functions("weightbook", 128, directory=directory)
    seconds, batches = _timing.seconds(grow, step, keys), zipf_batches(keys)
    if layer.size() != len(keys):
        raise RuntimeError("The table did not take every key.")
    _common.print_header("Keys", "Growth, s", "Step, ms", "Lookup, ms", "Own memory, MB")
    split = len(batches) * 2 // 3
    times = median_ms(step, batches[:split]), median_ms(lookup, batches[split:])
    _common.print_row(f"{len(keys):,}", *(f"{x:.0f}" for x in (seconds, *times, own_memory())))


def retrieval(count, rounds):
    """The milliseconds for one query's 100 best keys, in a float table and in a 4-bit one."""
    import keras
    import tensorflow as tf

    import weightbook as wb

    rows = np.random.default_rng(0).normal(size=(count, 32)).astype("float32")
    (table := wb.embeddings.DynamicEmbedding(32)).assign(make_keys(count), rows)
    queries, contenders = [tf.constant(row[None]) for row in rows[: size(50, tiny=10)]], {}
    model = keras.Model(query := keras.Input((32,)), table.top_k(query, 100))

    def measure(functions):
        return {place: median_ms(function, queries) for place, function in functions.items()}

    for name, each in ("float", model), ("4 bits", wb.embeddings.cluster_table(model)):
        with tempfile.TemporaryDirectory() as folder:
            wb.export.save_saved_model(each, folder)
            loaded = tf.saved_model.load(folder)
        # The lambda keeps `loaded` alive, and with it the table.
        served = {"in Python": tf.function(each), "in a SavedModel": lambda x, m=loaded: m.serve(x)}
        contenders[name] = functools.partial(measure, served)
    return _timing.take_turns(contenders, rounds)


def scale(count):
    """The time and memory, for each key, to grow a table, save it, restore it and reshard it."""
    import tensorflow as tf

    from weightbook.embeddings._storage.checkpoints.resharding import reshard

    def timed(function, *arguments):
        before = resident()
        _common.reset_peak_memory()
        seconds, rise = _timing.seconds(function, *arguments), _common.memory_mb() - before
        return f"{1e6 * seconds / count:.2f} µs, {1e6 * rise / count:.0f} B"

    keys = make_keys(count)
    layer, step, _ = functions("weightbook", 32, shards=4)
    step(keys[:8])
    costs = [timed(grow, step, keys)]
    with tempfile.TemporaryDirectory() as folder:
        prefix = os.path.join(folder, "saved", "ckpt")
        costs.append(timed(tf.train.Checkpoint(table=layer).write, prefix))
        other = functions("weightbook", 32, shards=3)[0]
        costs.append(timed(tf.train.Checkpoint(table=other).read, prefix))
        if other.size() != count:
            raise RuntimeError("The restored table lacks keys.")
        del layer, step, other
        costs.append(timed(reshard, prefix, os.path.join(folder, "resharded"), 7))
    return costs


def print_tables(width, directory, arguments):
    def run(*options):
        return functools.partial(
            _processes.in_process, compare, "weightbook", width, count, *options
        )

    count = arguments.keys
    contenders = {
        "weightbook": run(),
        "keys that are multiples of 2^32": run("multiples"),
        "RowwiseAdagrad": run("random", {"rowwise": True}),
        "directory": run("random", {"directory": directory}),
    }
    if arguments.tfra:
        contenders["TFRA"] = lambda: _processes.in_tfra(
            arguments.tfra, compare, "tfra", width, count
        )
    if arguments.fbgemm:
        contenders["FBGEMM, fixed size"] = functools.partial(
            _processes.in_process, fixed_table, width, count, python=arguments.fbgemm
        )
    results = _timing.take_turns(contenders, arguments.rounds)
    for name, own in results.items():
        cells = (_timing.spread(own[f], spec) if f in own else "" for f, spec in FIELDS.items())
        _common.print_row(width, name, *cells)
    if arguments.tfra:
        cells = (_timing.ratio(results["TFRA"][f], results["weightbook"][f]) for f in FIELDS)
        _common.print_row(width, "TFRA / weightbook", *cells)


def main():
    parser = _common.parser(__doc__.splitlines()[0])
    parser.add_argument("--tfra", metavar="PYTHON", help="a Python that has TFRA")
    parser.add_argument("--fbgemm", metavar="PYTHON", help="a Python that has fbgemm-gpu-cpu")
    parser.add_argument("--beyond", type=float, metavar="GB", help="only grow a table in files")
    parser.add_argument("--keys", type=int, default=size(10**6, tiny=10**4))
    parser.add_argument("--widths", type=int, nargs="*", default=size([32, 64], tiny=[4]))
    parser.add_argument("--rounds", type=int, default=size(3, tiny=1), help="for each median")
    counts = size([10**6, 3 * 10**6, 10**7], tiny=[1000])
    parser.add_argument("--scale", type=int, nargs="*", default=counts)
    arguments = parser.parse_args()
    _common.print_machine()

    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"  # With it, a process keeps more of its memory.
    with tempfile.TemporaryDirectory() as folder:
        if arguments.beyond:
            return beyond_memory(folder, arguments.beyond)
        _common.print_header(
            *("Width", "Table", "Step, ms", "Lookup, ms", "Growth, s", "Bytes a key", "At the peak")
        )
        for width in arguments.widths if arguments.rounds else ():
            print_tables(width, folder, arguments)

    _common.print_header("One query's top_k", "Float, ms", "4 bits, ms", "4 bits / float")
    plain, packed = _processes.in_process(retrieval, arguments.keys, arguments.rounds or 1).values()
    for place in plain:
        times = (f"{_timing.median(own[place]):.1f}" for own in (plain, packed))
        _common.print_row(place, *times, _timing.ratio(packed[place], plain[place]))

    _common.print_header("Keys", "Grow", "Save", "Restore, 4 to 3", "Reshard, 4 to 7")
    for count in arguments.scale:
        _common.print_row(f"{count:,}", *_processes.in_process(scale, count))


if __name__ == "__main__":
    main()
