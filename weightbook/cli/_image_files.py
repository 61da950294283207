"""Finds the images in a folder, and reads each as a viewer shows it."""

import contextlib
import io
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np

# Pillow's readers that we let see a file. Others run a program, or take nearly anything for theirs.
_FORMATS = "AVIF", "BMP", "GIF", "ICO", "JPEG", "JPEG2000", "PNG", "PPM", "QOI", "TIFF", "WEBP"
_ONLY_BY_SUFFIX = "DDS", "PCX", "PSD", "SGI", "TGA"
# A file with one of these is an image, and so an error if it cannot be read.
_OTHER_SUFFIXES = ".avif", ".heic", ".heif", ".jxl", ".svg", ".exr", ".dcm", ".cr3", ".raf", ".eps"
_MAX_16_BITS = 2**16 - 1


def find(folder: pathlib.Path) -> list[pathlib.Path]:
    """In the order of their names, with those behind links, and without hidden ones."""
    from PIL import Image

    known = _FORMATS + _ONLY_BY_SUFFIX
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in known}
    suffixes.update(_OTHER_SUFFIXES)
    found = [
        path for path in _files(folder, ()) if path.suffix.lower() in suffixes or _is_image(path)
    ]
    if not found:
        raise ValueError(f"{folder} has no image. Give a folder of JPEG, PNG or similar files.")
    return found


def read(path: pathlib.Path, mode: str) -> Any:
    """Upright, in sRGB and with 8 bits. Unless `mode` is RGBA, what is clear becomes white."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=_installed(_FORMATS + _ONLY_BY_SUFFIX)) as stored:
            image = _in_8_bits(ImageOps.exif_transpose(stored), stored.format)
            alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
            colours = _in_srgb(image, stored.info.get("icc_profile"))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Save it as a PNG or JPEG file, or remove it."
        ) from error
    if alpha and mode == "RGBA":
        colours.putalpha(alpha)
    elif alpha:
        colours = Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)
    return colours.convert(mode)


def _files(folder: pathlib.Path, above: tuple[str, ...]) -> Iterator[pathlib.Path]:
    if (real := os.path.realpath(folder)) in above:  # A link that leads back up.
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files(path, (*above, real))
        elif path.is_file():
            yield path
        elif not path.exists():
            raise ValueError(f"{path} is a link to nothing. Mend it, or remove it.")


def _is_image(path: pathlib.Path) -> bool:
    """By its content, for a file whose name does not say so."""
    from PIL import Image

    try:
        with Image.open(path, formats=_installed(_FORMATS)):
            return True
    except PermissionError:
        raise
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _installed(formats: tuple[str, ...]) -> list[str]:
    from PIL import Image

    Image.init()
    return [kind for kind in formats if kind in Image.OPEN]


def _in_8_bits(image: Any, kind: str | None) -> Any:
    """Pillow would cut off all that is above 255, and so turn a 16-bit image white."""
    from PIL import Image

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    has_16_bits = image.mode.startswith("I;16") or (image.mode == "I" and kind in ("PNG", "PPM"))
    if not (has_16_bits or (image.mode == "F" and 0 <= values.min() <= values.max() <= 1)):
        raise ValueError("its values do not show which is black and which is white")
    white = _MAX_16_BITS if has_16_bits else 1
    grey = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _in_srgb(image: Any, profile: bytes | None) -> Any:
    from PIL import ImageCms

    if image.mode != "CMYK":  # By way of RGBA, as Pillow asks for a palette with clear colours.
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # Viewers too ignore a damaged profile.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    return image.convert("RGB")
