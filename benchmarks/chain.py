"""Prunes, clusters and quantizes a Fashion-MNIST net, and runs its int8 file, beside tfmot.

The same code runs on both libraries, apart from the imports and the call that writes the file.
"""

import argparse
import pathlib
import statistics
import tempfile
import time
import types

import _common
import accuracy
import numpy as np

LIBRARIES = "weightbook", "tfmot"
STAGES = "pruned", "clustered", "quantized", "in LiteRT"
FILE = "file - Keras", "zeros", "integers"
BATCH, SPARSITY, CLUSTERS = 128, 0.8, 8
WARM_UP = 3  # Steps that are not timed, because the first ones allocate.


def load(name):
    """The names that the benchmark needs from a library."""
    if name == "weightbook":
        import keras

        import weightbook as wb

        def save(model, path):
            wb.export.save_litert(model, path, encoding="int8")

        parts = wb.pruning, wb.clustering.experimental.cluster_weights, wb.clustering
        rest = wb.quantization, wb.quantization
    else:
        import tensorflow as tf
        import tensorflow_model_optimization as tfmot
        import tf_keras as keras
        from tensorflow_model_optimization.python.core.clustering.keras.experimental import cluster

        def save(model, path):
            converter = tf.lite.TFLiteConverter.from_keras_model(model)
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            path.write_bytes(converter.convert())

        parts = tfmot.sparsity.keras, cluster.cluster_weights, tfmot.clustering.keras
        rest = tfmot.quantization.keras, tfmot.experimental.combine
    names = "keras", "save", "pruning", "cluster", "clustering", "quantization", "combine"
    return types.SimpleNamespace(**dict(zip(names, (keras, save, *parts, *rest), strict=True)))


def cnn(keras):
    return accuracy.trained_model(keras)


def depthwise(keras):
    layers, model = keras.layers, keras.Sequential([keras.Input((28, 28, 1))])

    def add(convolution):
        for layer in convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU():
            model.add(layer)

    add(layers.Conv2D(16, 3, strides=2, padding="same", use_bias=False))
    for filters, strides in (32, 1), (64, 2), (128, 2):
        add(layers.DepthwiseConv2D(3, strides, padding="same", use_bias=False))
        add(layers.Conv2D(filters, 1, use_bias=False))
    for layer in layers.Flatten(), layers.Dense(10):
        model.add(layer)
    return model


def compiled(keras, model, rate):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, jit_compile=False)
    return model


def pretrain(net, data, path):
    """Both libraries start from the same weights. The CNN has its own already."""
    import keras

    keras.utils.set_random_seed(0)
    model, data = globals()[net](keras), np.load(data)
    if net != "cnn":
        compiled(keras, model, 1e-3).fit(data["x"], data["y"], BATCH, 3, verbose=0)
    np.savez(path, *model.get_weights())
    return score(model.predict(data["test_x"], 500, verbose=0), data["test_y"])


def score(logits, labels):
    return 100 * float(np.mean(logits.argmax(-1) == labels))


def chain(library, net, data, weights, seed, path):
    """The accuracy after each stage in Keras, the seconds for them all, and those for the file."""
    lib, data, scores = load(library), dict(np.load(data)), []
    model, rng = globals()[net](lib.keras), np.random.default_rng(seed)
    model.set_weights(list(np.load(weights).values()))
    start, scoring = time.perf_counter(), 0

    def train(model, rate, epochs=1, callbacks=()):
        nonlocal scoring
        # Both libraries see the same batches.
        order = np.concatenate([rng.permutation(len(data["x"])) for _ in range(epochs)])
        x, y = data["x"][order], data["y"][order]
        options = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
        compiled(lib.keras, model, rate).fit(x, y, BATCH, **options)
        scoring -= time.perf_counter()
        scores.append(score(model.predict(data["test_x"], 500, verbose=0), data["test_y"]))
        scoring += time.perf_counter()
        return model

    pruned = lib.pruning.prune_low_magnitude(
        model, lib.pruning.PolynomialDecay(0, SPARSITY, 0, 600)
    )
    model = lib.pruning.strip_pruning(train(pruned, 5e-4, 2, [lib.pruning.UpdatePruningStep()]))
    seeds = lib.clustering.CentroidInitialization.KMEANS_PLUS_PLUS
    clustered = lib.cluster(model, CLUSTERS, seeds, preserve_sparsity=True)
    model = lib.clustering.strip_clustering(train(clustered, 1e-4))
    scheme = lib.combine.Default8BitClusterPreserveQuantizeScheme(preserve_sparsity=True)
    aware = lib.quantization.quantize_apply(lib.quantization.quantize_annotate_model(model), scheme)
    model, trained = lib.combine.strip_clustering_cqat(train(aware, 1e-4)), time.perf_counter()
    lib.save(model, pathlib.Path(path))
    return scores, (trained - start - scoring, time.perf_counter() - trained)


def run_file(path, data):
    """Its accuracy; and for the pruned kernels, their zeros and their most distinct integers."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter, data = Interpreter(path), np.load(data)
    serve = interpreter.get_signature_runner()
    (name,) = serve.get_input_details()
    logits = [next(iter(serve(**{name: x}).values())) for x in np.split(data["test_x"], 20)]

    from ai_edge_litert.tools import flatbuffer_utils

    model, kernels = flatbuffer_utils.read_model(path), []
    graph = model.subgraphs[0]
    for operator in graph.operators:
        if flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex) in (
            "CONV_2D",
            "FULLY_CONNECTED",
        ):
            values = model.buffers[graph.tensors[operator.inputs[1]].buffer].data
            kernels.append(np.frombuffer(values, np.int8))
    zeros = 100 * float(np.mean(np.concatenate(kernels) == 0))
    return (
        score(np.concatenate(logits), data["test_y"]),
        zeros,
        max(len(np.unique(k)) for k in kernels),
    )


def steps(library, net, turns):
    """The mean step in ms, for each turn of the plain, the pruned and the quantized model."""
    import tensorflow as tf

    lib, rng, fits = load(library), np.random.default_rng(0), []
    # It prunes at every hundredth step, as a real run does, and a turn has one such step.
    schedule = lib.pruning.PolynomialDecay(0, SPARSITY, 0, 10_000)
    for wrap in (
        lambda model: model,
        lambda model: lib.pruning.prune_low_magnitude(model, schedule),
        lib.quantization.quantize_model,
    ):
        model = _common.mlp(lib.keras) if net == "mlp" else globals()[net](lib.keras)
        x, y = rng.random((BATCH, *model.input_shape[1:]), "float32"), rng.integers(10, size=BATCH)
        fits.append((compiled(lib.keras, wrap(model), 1e-4), tf.data.Dataset.from_tensors((x, y))))

    def mean_step(model, batch, count):
        ends = []
        timer = lib.keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        callbacks = [timer, lib.pruning.UpdatePruningStep()]
        model.fit(batch.repeat(count + WARM_UP), shuffle=False, verbose=0, callbacks=callbacks)
        return 1e3 * (ends[-1] - ends[WARM_UP - 1]) / count

    return [[mean_step(*fit, 100) for fit in fits] for _ in range(turns)]


def print_chain(net, folder, seeds):
    data, weights, path = (f"{folder}/{name}" for name in ("data.npz", "net.npz", "net.tflite"))
    start = _common.in_process(pretrain, net, data, weights)
    _common.print_header(f"{net}, from {start:.2f}%", *STAGES, *FILE, "training", "export")
    results = {library: [] for library in LIBRARIES}
    for seed in range(seeds):  # They take turns, so that a slow spell affects both.
        for library in LIBRARIES:
            scores, seconds = _common.in_process(chain, library, net, data, weights, seed, path)
            in_file, zeros, integers = _common.in_process(run_file, path, data)
            results[library].append(
                [*scores, in_file, in_file - scores[-1], zeros, integers, *seconds]
            )
    for library, runs in results.items():
        *scores, gaps, zeros, integers, training, export = zip(*runs, strict=True)
        _common.print_row(
            library,
            *(f"{statistics.mean(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in scores),
            f"{min(gaps):+.2f} to {max(gaps):+.2f}",
            f"{min(zeros):.1f}%",
            max(integers),
            *(f"{statistics.median(seconds):.1f} s" for seconds in (training, export)),
        )


def print_steps(nets, turns):
    _common.print_header("", "", "plain step", "pruned", "x plain", "quantized", "x plain")
    for net in nets:
        for library in LIBRARIES:
            plain, *others = zip(*_common.in_process(steps, library, net, turns), strict=True)
            cells = [f"{statistics.median(plain):.1f} ms"]
            for times in others:
                cells.append(f"{statistics.median(times):.1f} ms")
                cells.append(_common.median_and_range(np.divide(times, plain)))
            _common.print_row(net, library, *cells)


def main():
    from weightbook.cli import _fashion

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--nets", nargs="*", default=["cnn", "depthwise"], help="for the chain")
    parser.add_argument("--steps", nargs="*", default=["mlp", "cnn", "depthwise"], help="to time")
    parser.add_argument("--seeds", type=int, default=3, help="runs, each with its own shuffle")
    parser.add_argument("--turns", type=int, default=5, help="turns of each model at stepping")
    arguments = parser.parse_args()

    _common.print_machine()
    (x, y), (test_x, test_y) = _fashion.load(arguments.data)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/data.npz", x=x, y=y, test_x=test_x, test_y=test_y)
        for net in arguments.nets:
            print_chain(net, folder, arguments.seeds)
    print_steps(arguments.steps, arguments.turns)


if __name__ == "__main__":
    main()
