"""A folder of images, as batches for a model."""

import math
import pathlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data
from weightbook.cli import _image_files, _pixel_range

_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_BATCH_SIZE = 32
# The size at which a model that takes any is traced.
_USUAL_SIZE = 224


class ImageFolder(keras.utils.PyDataset):
    """The images in a folder and those below it, resized for the model and read as needed.

    Attributes:
        names: Each image's path within the folder, in the order in which they are given.
        labels: If it is set, the batches have these too. They are in the same order.
    """

    def __init__(self, path: str, model: keras.Model, pixel_range: Sequence[float] | None) -> None:
        super().__init__()
        specs = _data.known_specs(model)
        shape = list(specs[0].shape[1:]) if len(specs) == 1 else []
        channels = shape[2] if len(shape) == 3 else 1
        if len(shape) not in (2, 3) or channels not in _MODE_OF_CHANNELS:
            raise ValueError(
                f"{path} is a folder, so it is read as images, and {model.name} does not take one "
                "input of height, width and 1, 3 or 4 channels. Give a .npy or .npz file."
            )
        self._folder = pathlib.Path(path)
        found = _image_files.find(self._folder)
        # Shuffled, since subfolders often hold a class each, but always in the same way.
        order = np.random.default_rng(0).permutation(len(found))
        self.names = [found[i].relative_to(self._folder) for i in order]
        self.labels: Any = None
        self._mode, self._dtype = _MODE_OF_CHANNELS[channels], specs[0].dtype
        preprocessor = getattr(model, "preprocessor", None)
        # A preset's own layer may crop an image, where we would squeeze it.
        self._resizing = getattr(getattr(preprocessor, "image_converter", None), "resizing", None)
        self._shape = shape
        if size := getattr(preprocessor, "image_size", None):
            self._shape[:2] = size
        else:
            self._resizing = None
        # Images that keep their own sizes cannot share a batch.
        self._batch_size = specs[0].shape[0] or (1 if None in self._shape else _BATCH_SIZE)
        sizes = [self._batch_size, *(size or _USUAL_SIZE for size in self._shape)]
        if not (ends := pixel_range or _pixel_range.of(model, tf.TensorSpec(sizes, self._dtype))):
            raise ValueError(
                f"{model.name} does not show which values it takes for black and white. Pass those "
                "that it was trained on, as in --pixel-range 0 255, --pixel-range 0 1 or "
                "--pixel-range -1 1."
            )
        self._black, self._white = map(float, ends)
        if not (math.isfinite(self._white - self._black) and self._white != self._black):
            raise ValueError("--pixel-range takes two numbers that differ, as in 0 1.")

    def __len__(self) -> int:
        return math.ceil(len(self.names) / self._batch_size)

    def __getitem__(self, index: int) -> Any:
        part = slice(index * self._batch_size, (index + 1) * self._batch_size)
        pixels = np.stack(list(map(self._read, self.names[part]))).astype(np.float32)
        x = self._black + pixels * ((self._white - self._black) / 255)
        x = x if self._dtype.is_floating else np.rint(x)  # Reading the batch checks that they fit.
        if self.labels is None:
            return x
        return x, keras.tree.map_structure(lambda labels: labels[part], self.labels)

    def _read(self, name: pathlib.Path) -> np.ndarray:
        from PIL import Image

        image = _image_files.read(self._folder / name, self._mode)
        if self._resizing is not None:
            pixels = np.asarray(image, np.float32).reshape(image.height, image.width, -1)
            return np.asarray(self._resizing(pixels))
        height, width = self._shape[0] or image.height, self._shape[1] or image.width
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return pixels.reshape(height, width, *self._shape[2:])
