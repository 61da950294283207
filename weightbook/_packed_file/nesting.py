"""Nests a packed file's manifest and small tensors in one deflated tensor.

A weight costs about 450 bytes of names, shapes and checksums, and a model of many small weights
would be mostly that. So its file holds a second safetensors file, in a zlib stream.
"""

import zlib

import numpy as np

from weightbook._base.damage import require

# The names of the tensor that holds the inner file, and of the manifest within that.
NESTED, MANIFEST = "folded", "manifest"

# A larger tensor has little to gain, and stays where it can be read by itself.
_MAX_TENSOR_BYTES = 2**12
# Other tools cannot look into the inner file, so it must save both this many bytes and this share.
_LEAST_SAVING, _LEAST_SHARE = 2**13, 0.1


def can_nest(tensor: np.ndarray) -> bool:
    # From bytes, safetensors reads only the types that NumPy itself has.
    return tensor.nbytes <= _MAX_TENSOR_BYTES and tensor.dtype.kind in "biuf"


def saves_enough(saving: int, size: int) -> bool:
    return saving >= max(_LEAST_SAVING, _LEAST_SHARE * size)


def nest(manifest: str, tensors: dict[str, np.ndarray], limit: int) -> np.ndarray | None:
    """The one tensor, or None if it would inflate to more than `limit` bytes."""
    import safetensors.numpy

    inner = safetensors.numpy.save(tensors | {MANIFEST: np.frombuffer(manifest.encode(), np.uint8)})
    return np.frombuffer(zlib.compress(inner, 9), np.uint8) if len(inner) <= limit else None


def unnest(nested: np.ndarray, limit: int) -> tuple[str, dict[str, np.ndarray]]:
    """The manifest and the small tensors."""
    import safetensors.numpy

    inflater = zlib.decompressobj()
    inner = inflater.decompress(nested.tobytes(), limit)
    require(inflater.eof and not inflater.unused_data, "its nested tensors do not end")
    tensors = safetensors.numpy.load(inner)
    return tensors.pop(MANIFEST).tobytes().decode(), tensors
