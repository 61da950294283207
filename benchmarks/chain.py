"""Prunes, clusters and quantizes a Fashion-MNIST net, and runs its int8 file, beside tfmot.

The same code runs on both libraries, apart from the imports and the call that writes the file.
"""

import functools
import itertools
import pathlib
import statistics
import tempfile
import types

import _common
import _models
import _processes
import _timing
import numpy as np
from _common import size

LIBRARIES = "weightbook", "tfmot"
STAGES = "pruned", "clustered", "quantized", "in LiteRT"
FILE = "file - Keras", "zeros", "integers"
BATCH, SPARSITY, CLUSTERS = 128, 0.8, 8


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


NETS = {"mlp": _models.mlp, "cnn": _models.cnn, "depthwise": depthwise}


def pretrain(net, data, path):
    """Both libraries start from the same weights. The CNN has its own already."""
    import keras

    keras.utils.set_random_seed(0)
    model, data = NETS[net](keras), np.load(data)
    if net != "cnn":
        _models.compiled(keras, model, 1e-3).fit(data["x"], data["y"], BATCH, 3, verbose=0)
    np.savez(path, *model.get_weights())
    return _models.accuracy(model, data["test_x"], data["test_y"])


def chain(library, net, data, weights, seed, path):
    """The accuracy after each stage in Keras, the seconds for them all, and those for the file."""
    lib, data, scores = load(library), dict(np.load(data)), []
    model, rng = _models.with_weights(NETS[net](lib.keras), weights), np.random.default_rng(seed)
    watch, scoring = _timing.Stopwatch(), 0

    def train(model, rate, epochs=1, callbacks=()):
        nonlocal scoring
        # Both libraries see the same batches.
        order = np.concatenate([rng.permutation(len(data["x"])) for _ in range(epochs)])
        x, y = data["x"][order], data["y"][order]
        options = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
        _models.compiled(lib.keras, model, rate).fit(x, y, BATCH, **options)
        scoring -= watch.seconds()
        scores.append(_models.accuracy(model, data["test_x"], data["test_y"]))
        scoring += watch.seconds()
        return model

    end, frequency = size((600, 100), tiny=(2, 1))
    schedule = lib.pruning.PolynomialDecay(0, SPARSITY, 0, end, frequency=frequency)
    pruned = lib.pruning.prune_low_magnitude(model, schedule)
    model = lib.pruning.strip_pruning(train(pruned, 5e-4, 2, [lib.pruning.UpdatePruningStep()]))
    seeds = lib.clustering.CentroidInitialization.KMEANS_PLUS_PLUS
    clustered = lib.cluster(model, CLUSTERS, seeds, preserve_sparsity=True)
    model = lib.clustering.strip_clustering(train(clustered, 1e-4))
    scheme = lib.combine.Default8BitClusterPreserveQuantizeScheme(preserve_sparsity=True)
    aware = lib.quantization.quantize_apply(lib.quantization.quantize_annotate_model(model), scheme)
    model = lib.combine.strip_clustering_cqat(train(aware, 1e-4))
    training = watch.seconds() - scoring
    return scores, (training, _timing.seconds(lib.save, model, pathlib.Path(path)))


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
        _models.percent_right(np.concatenate(logits), data["test_y"]),
        zeros,
        max(len(np.unique(k)) for k in kernels),
    )


def steps(library, net, turns):
    """The mean step in ms, for each turn of the plain, the pruned and the quantized model."""
    import tensorflow as tf

    lib, count = load(library), _timing.WARM_UP + size(100, tiny=2)
    # It prunes at every hundredth step, as a real run does, and a turn has one such step.
    schedule = lib.pruning.PolynomialDecay(0, SPARSITY, 0, 10_000)
    wraps = {
        "plain": lambda model: model,
        "pruned": lambda model: lib.pruning.prune_low_magnitude(model, schedule),
        "quantized": lib.quantization.quantize_model,
    }

    def mean_step(model, batches):
        options = {"shuffle": False, "callbacks": [lib.pruning.UpdatePruningStep()]}
        seconds = _timing.step_seconds(lib.keras, model, batches, **options)
        return 1e3 * statistics.mean(seconds[_timing.WARM_UP :])

    contenders = {}
    for name, wrap in wraps.items():
        model = NETS[net](lib.keras)
        batches = tf.data.Dataset.from_tensors(_models.random_examples(model, BATCH)).repeat(count)
        model = _models.compiled(lib.keras, wrap(model), 1e-4)
        contenders[name] = functools.partial(mean_step, model, batches)
    return _timing.take_turns(contenders, turns)


def print_chain(net, folder, seeds):
    data, weights, path = (f"{folder}/{name}" for name in ("data.npz", "net.npz", "net.tflite"))
    start = _processes.in_process(pretrain, net, data, weights)
    _common.print_header(f"{net}, from {start:.2f}%", *STAGES, *FILE, "training", "export")

    def run(library, seed):
        scores, seconds = _processes.in_process(
            chain, library, net, data, weights, next(seed), path
        )
        in_file, zeros, integers = _processes.in_process(run_file, path, data)
        return [*scores, in_file, in_file - scores[-1], zeros, integers, *seconds]

    contenders = {name: functools.partial(run, name, itertools.count()) for name in LIBRARIES}
    for library, runs in _timing.take_turns(contenders, seeds).items():
        *scores, gaps, zeros, integers, training, export = zip(*runs, strict=True)
        _common.print_row(
            library,
            *(f"{statistics.mean(s):.2f} ({min(s):.2f} to {max(s):.2f})" for s in scores),
            f"{min(gaps):+.2f} to {max(gaps):+.2f}",
            f"{min(zeros):.1f}%",
            max(integers),
            *(f"{_timing.median(seconds):.1f} s" for seconds in (training, export)),
        )


def print_steps(nets, turns):
    _common.print_header("", "", "plain step", "pruned", "x plain", "quantized", "x plain")
    for net in nets:
        for library in LIBRARIES:
            plain, *others = _processes.in_process(steps, library, net, turns).values()
            cells = [f"{_timing.median(plain):.1f} ms"]
            for times in others:
                cells += [f"{_timing.median(times):.1f} ms", _timing.ratio(times, plain)]
            _common.print_row(net, library, *cells)


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "data", _models.FASHION_HELP)
    nets, timed = size((["cnn", "depthwise"], list(NETS)), tiny=(["cnn"], ["cnn"]))
    parser.add_argument("--nets", nargs="*", default=nets, help="for the chain")
    parser.add_argument("--steps", nargs="*", default=timed, help="to time")
    parser.add_argument(
        "--seeds", type=int, default=size(3, tiny=1), help="runs, each with its own shuffle"
    )
    parser.add_argument(
        "--turns", type=int, default=size(5, tiny=2), help="turns of each model at stepping"
    )
    arguments = parser.parse_args()

    _common.print_machine()
    with tempfile.TemporaryDirectory() as folder:
        _models.save_fashion(arguments.data, f"{folder}/data.npz")
        for net in arguments.nets:
            print_chain(net, folder, arguments.seeds)
    print_steps(arguments.steps, arguments.turns)


if __name__ == "__main__":
    main()
