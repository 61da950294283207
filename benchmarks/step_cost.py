"""What clustering adds to a training step, and to the wait for the first one, on three models."""

import argparse
import statistics
import time

import _common

WARM_UP = 3  # Steps that are not timed, because the first ones allocate.


def narrow(keras, rng):
    layers = [keras.layers.Dense(64, "relu") for _ in range(50)]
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
    began = time.perf_counter()
    model = cluster(model, 16, **options)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(), loss, jit_compile=False)
    batches = tf.data.Dataset.from_tensors((x, y)).repeat()

    def fit(steps):
        ends = []
        timer = keras.callbacks.LambdaCallback(
            on_batch_end=lambda batch, logs: ends.append(time.perf_counter())
        )
        model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=[timer])
        return ends

    return fit, fit(WARM_UP)[0] - began


def first_step(name, library, options):
    return start(name, library, options)[1]


def steps(name, options, turns):
    """The median step of each turn, in ms. The models take turns, so a slow spell affects both."""
    import numpy as np

    fits = [start(name, library, options)[0] for library in ("plain", "weightbook")]
    count = MODELS[name][1] + 1
    return [[np.median(np.diff(fit(count))) * 1e3 for fit in fits] for _ in range(turns)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help="some of the models")
    parser.add_argument("--rounds", type=int, default=3, help="processes for each first step")
    parser.add_argument("--turns", type=int, default=15, help="turns of each model at stepping")
    parser.add_argument("--per-channel", action="store_true", help="a codebook for each channel")
    arguments = parser.parse_args()
    options = {"cluster_per_channel": arguments.per_channel}

    _common.print_machine()
    _common.print_header("", "plain step", "clustered, x plain", "plain first step", "x plain")
    for name in arguments.models:
        later = _common.in_process(steps, name, options, arguments.turns)
        first = [
            [_common.in_process(first_step, name, x, options) for x in ("plain", "weightbook")]
            for _ in range(arguments.rounds)
        ]
        cells = [MODELS[name][0]]
        for pairs, unit in (later, "ms"), (first, "s"):
            cells.append(f"{statistics.median(plain for plain, _ in pairs):.1f} {unit}")
            cells.append(_common.median_and_range(ours / plain for plain, ours in pairs))
        _common.print_row(*cells)


if __name__ == "__main__":
    main()
