"""A folder of images, as batches for a model."""

import math
import pathlib
import warnings
from collections.abc import Sequence

import keras
import numpy as np

from weightbook import _model

_SUFFIXES = ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"
_MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
_BATCH_SIZE = 32


class ImageFolder(keras.utils.PyDataset):
    """The images in a folder and those below it, resized for the model and read as needed."""

    def __init__(self, path: str, model: keras.Model, pixel_range: Sequence[float] | None) -> None:
        super().__init__()
        specs = _model.known_specs(model)
        shape = list(specs[0].shape[1:]) if len(specs) == 1 else []
        channels = shape[2] if len(shape) == 3 else 1
        if len(shape) not in (2, 3) or channels not in _MODE_OF_CHANNELS:
            raise ValueError(
                f"{path} is a folder, so it is read as images, and {model.name} does not take one "
                "input of height, width and 1, 3 or 4 channels. Give a .npy or .npz file."
            )
        self._paths = _image_files(pathlib.Path(path))
        self._mode, self._dtype = _MODE_OF_CHANNELS[channels], specs[0].dtype.as_numpy_dtype
        self._shape = shape
        if size := getattr(getattr(model, "preprocessor", None), "image_size", None):
            self._shape[:2] = size
        # Images that keep their own sizes cannot share a batch.
        self._batch_size = specs[0].shape[0] or (1 if None in self._shape else _BATCH_SIZE)
        self._black, self._white = map(float, pixel_range or (0, 255))
        if pixel_range is None and specs[0].dtype.is_floating and not _rescales(model):
            warnings.warn(
                f"{model.name} has no Rescaling layer, and is given pixels from 0 to 255. If it "
                "takes others, say so, as in --pixel-range 0 1.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return math.ceil(len(self._paths) / self._batch_size)

    def __getitem__(self, index: int) -> np.ndarray:
        paths = self._paths[index * self._batch_size :][: self._batch_size]
        pixels = np.stack(list(map(self._read, paths))).astype(np.float32)
        return (self._black + pixels * ((self._white - self._black) / 255)).astype(self._dtype)

    def _read(self, path: pathlib.Path) -> np.ndarray:
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as stored:
                if stored.mode.startswith(("I", "F")):
                    raise ValueError("it has more than 8 bits a pixel")
                image = ImageOps.exif_transpose(stored).convert(self._mode)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot read {path}: {error}. Replace it, or remove it.") from error
        height, width = self._shape[0] or image.height, self._shape[1] or image.width
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return pixels.reshape(height, width, *self._shape[2:])


def _image_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """In a shuffled order that is always the same, since subfolders often hold a class each."""
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise ValueError(f"{folder} has no image. Their names must end in {', '.join(_SUFFIXES)}.")
    return [found[i] for i in np.random.default_rng(0).permutation(len(found))]


def _rescales(model: keras.Model) -> bool:
    layers = _model.layers(model)
    has_layer = any(isinstance(layer, keras.layers.Rescaling) for layer in layers)
    return has_layer or _model.has_preprocessor(model)
