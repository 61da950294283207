"""Reads Fashion-MNIST, and builds the small CNN that the demo and benchmarks train on it."""

import gzip
import math
import zlib
from pathlib import Path

import keras
import numpy as np

SAMPLE = Path(__file__).parent / "data"

Split = tuple[np.ndarray, np.ndarray]


def load(directory: Path = SAMPLE) -> tuple[Split, Split]:
    """The training and test sets, each as images scaled to [0, 1] and labels."""
    return _split(directory, "train"), _split(directory, "t10k")


def cnn() -> keras.Model:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((28, 28, 1), name="image"),
            layers.Conv2D(16, 3, activation="relu", name="conv1"),
            layers.MaxPooling2D(name="pool1"),
            layers.Conv2D(32, 3, activation="relu", name="conv2"),
            layers.MaxPooling2D(name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(128, activation="relu", name="hidden"),
            layers.Dense(10, name="logits"),
        ],
        name="fashion_cnn",
    )


def _split(directory: Path, name: str) -> Split:
    images = _read(directory / f"{name}-images-idx3-ubyte", (28, 28))
    labels = _read(directory / f"{name}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or not len(labels) or labels.max() > 9:
        raise ValueError(
            f"The {name} files in {directory} do not hold one label from 0 to 9 for each image. "
            "Download Fashion-MNIST again."
        )
    return images[..., None].astype("float32") / 255, labels.astype("int32")


def _read(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    """Reads an IDX file of bytes, gzipped or not."""
    zipped = path.with_name(f"{path.name}.gz")
    if not (zipped.is_file() or path.is_file()):
        raise FileNotFoundError(
            f"{zipped} is missing. --data needs the folder that holds Fashion-MNIST's four files, "
            "from https://github.com/zalandoresearch/fashion-mnist."
        )
    path = zipped if zipped.is_file() else path
    try:
        data = path.read_bytes()
        # A browser may unpack the file and keep its name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = np.frombuffer(data, ">u4", 2 + len(item_shape)).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
        # The magic number is 0x08 for unsigned bytes, followed by the number of axes.
        if magic != 0x800 + len(shape) or tuple(shape[1:]) != item_shape:
            raise ValueError("its header is not the expected one")
        if values.size != math.prod(shape):
            raise ValueError("its length does not match its header")
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}. Download it again.") from error
    return values.reshape(shape)
