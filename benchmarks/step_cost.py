"""What clustering adds to a training step, and to the wait for the first one, on three models."""

import functools

import _common
import _models
import _processes
import _timing
from _common import size

LIBRARIES = "plain", "weightbook"


def narrow(keras, rng):
    layers = [keras.layers.Dense(64, "relu") for _ in range(size(50, tiny=2))]
    model = keras.Sequential([keras.Input((64,)), *layers])
    return model, rng.random((64, 64), "float32"), rng.integers(64, size=64)


def mobilenet(keras, rng):
    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classifier_activation=None)
    return model, rng.random((16, 96, 96, 3), "float32"), rng.integers(1000, size=16)


def transformer(keras, rng):
    layers = keras.layers
    tokens = keras.Input((64,), dtype="int32")
    x = layers.Embedding(30_000, 256)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "relu")(x)))
    model = keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
    return model, rng.integers(30_000, size=(16, 64), dtype="int32"), rng.integers(10, size=16)


# For each model: its description, and the steps in one turn, which takes about a second.
MODELS = {
    "narrow": ("50 Dense(64) layers, batch 64", 200),
    "mobilenet": ("MobileNetV2 at 96 x 96, batch 16", 4),
    "transformer": ("a transformer with 30,000 tokens, batch 16 x 64", 4),
}


def start(name, library, options):
    """Gives a function that fits for some steps, and the seconds to the end of the first step."""
    import numpy as np
    import tensorflow as tf

    keras, cluster, _ = _common.library(library)
    keras.utils.set_random_seed(0)
    model, x, y = globals()[name](keras, np.random.default_rng(0))
    watch = _timing.Stopwatch()
    model = _models.compiled(keras, cluster(model, 16, **options))
    batches = tf.data.Dataset.from_tensors((x, y)).repeat()

    def fit(steps):
        return _timing.step_seconds(keras, model, batches, steps_per_epoch=steps, shuffle=False)

    before_fit = watch.seconds()
    return fit, before_fit + fit(_timing.WARM_UP)[0]


def first_step(name, library, options):
    return start(name, library, options)[1]


def steps(name, options, turns):
    """The median step of each turn, in ms."""

    def median_step(fit):
        # The first step also has the start of `fit` in it.
        return 1e3 * _timing.median(fit(1 + size(MODELS[name][1], tiny=3))[1:])

    fits = {library: start(name, library, options)[0] for library in LIBRARIES}
    return _timing.take_turns({x: functools.partial(median_step, fits[x]) for x in fits}, turns)


def main():
    parser = _common.parser(__doc__)
    models = size(list(MODELS), tiny=["narrow"])
    parser.add_argument("models", nargs="*", default=models, help="some of the models")
    parser.add_argument(
        "--rounds", type=int, default=size(3, tiny=1), help="processes for each first step"
    )
    parser.add_argument(
        "--turns", type=int, default=size(15, tiny=2), help="turns of each model at stepping"
    )
    parser.add_argument("--per-channel", action="store_true", help="a codebook for each channel")
    arguments = parser.parse_args()
    options = {"cluster_per_channel": arguments.per_channel}

    _common.print_machine()
    _common.print_header("", "plain step", "clustered, x plain", "plain first step", "x plain")
    for name in arguments.models:
        later = _processes.in_process(steps, name, options, arguments.turns)
        contenders = {
            library: functools.partial(_processes.in_process, first_step, name, library, options)
            for library in LIBRARIES
        }
        first = _timing.take_turns(contenders, arguments.rounds)
        cells = [MODELS[name][0]]
        for times, unit in (later, "ms"), (first, "s"):
            cells.append(f"{_timing.median(times['plain']):.1f} {unit}")
            cells.append(_timing.ratio(times["weightbook"], times["plain"]))
        _common.print_row(*cells)


if __name__ == "__main__":
    main()
