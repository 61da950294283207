"""The plain Keras models and the data that several benchmarks use. `keras` may be Keras 2."""

import pathlib

import _common
import numpy as np

CNN_WEIGHTS = pathlib.Path(__file__).parent / "data" / "fashion_cnn_weights.npz"
FASHION_HELP = "the folder of Fashion-MNIST's IDX files"


def mlp(keras, width=None):
    dense, width = keras.layers.Dense, width or _common.size(2048, tiny=32)
    return keras.Sequential(
        [keras.Input((784,)), dense(width, "relu"), dense(width, "relu"), dense(10)]
    )


def cnn(keras):
    """The trained Fashion-MNIST net. The tiny one has two layers, and random weights."""
    if _common.is_tiny():
        return tiny_cnn(keras, (28, 28, 1))
    layers, model = keras.layers, keras.Sequential([keras.Input((28, 28, 1))])
    for filters in 16, 32:
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10):
        model.add(layer)
    return with_weights(model, CNN_WEIGHTS)


def tiny_cnn(keras, shape):
    layers, rng = keras.layers, np.random.default_rng(0)
    stack = layers.Conv2D(16, 3, strides=2, activation="relu"), layers.Flatten(), layers.Dense(10)
    model = keras.Sequential([keras.Input(shape), *stack])
    # From NumPy, so that Keras 2 and Keras 3 get the same ones.
    model.set_weights([rng.normal(0, 0.1, each.shape) for each in model.get_weights()])
    return model


def with_weights(model, path):
    model.set_weights(list(np.load(path).values()))
    return model


def compiled(keras, model, rate=1e-3):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, jit_compile=False)
    return model


def fashion(folder):
    """The training and test sets. Without a folder, they are the sample in the package."""
    from weightbook.cli import _fashion

    if _common.is_tiny():
        (x, y), (test_x, test_y) = _fashion.load()
        return (x[:256], y[:256]), (test_x[:40], test_y[:40])
    return _fashion.load(pathlib.Path(folder or _fashion.SAMPLE))


def save_fashion(folder, path):
    """For the processes that measure tfmot, which do not import weightbook."""
    (x, y), (test_x, test_y) = fashion(folder)
    np.savez(path, x=x, y=y, test_x=test_x, test_y=test_y)


def percent_right(logits, labels):
    return 100 * float(np.mean(logits.argmax(-1) == labels))


def accuracy(model, x, labels):
    return percent_right(model.predict(x, 500, verbose=0), labels)


def random_examples(model, count):
    """Inputs, and labels of ten classes."""
    rng = np.random.default_rng(0)
    return rng.random((count, *model.input_shape[1:]), "float32"), rng.integers(10, size=count)


def zipf(count, shape, seed):
    """Numbers below `count`. That of rank r comes with a probability that falls as r^-1.05."""
    weights = np.arange(1, count + 1) ** -1.05
    return np.random.default_rng(seed).choice(count, shape, p=weights / weights.sum())
