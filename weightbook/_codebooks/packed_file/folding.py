"""Folds a packed file's manifest and small tensors into one deflated tensor.

A weight costs about 450 bytes of names, shapes and checksums, and a model of many small weights
would be mostly that. Folded, its file holds a second safetensors file, in a zlib stream.
"""

import zlib

import numpy as np

from weightbook._codebooks.packed_file.manifest import require

FOLDED, MANIFEST = "folded", "manifest"

# A larger tensor has little to gain, and stays where it can be read by itself.
_MAX_TENSOR_BYTES = 2**12
# Other tools cannot look into a folded file, so it must save both this many bytes and this share.
_LEAST_SAVING, _LEAST_SHARE = 2**13, 0.1


def saves_enough(saving: int, size: int) -> bool:
    return saving >= max(_LEAST_SAVING, _LEAST_SHARE * size)


def fold(manifest: str, tensors: dict[str, np.ndarray], limit: int) -> dict[str, np.ndarray] | None:
    """The tensors of the folded file, or None if it would inflate to more than `limit` bytes."""
    import safetensors.numpy

    # From bytes, safetensors reads only the types that NumPy itself has.
    small = {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.nbytes <= _MAX_TENSOR_BYTES and tensor.dtype.kind in "biuf"
    }
    inner = safetensors.numpy.save(small | {MANIFEST: np.frombuffer(manifest.encode(), np.uint8)})
    if len(inner) > limit:
        return None
    large = {name: tensor for name, tensor in tensors.items() if name not in small}
    return large | {FOLDED: np.frombuffer(zlib.compress(inner, 9), np.uint8)}


def unfold(folded: np.ndarray, limit: int) -> tuple[str, dict[str, np.ndarray]]:
    """The manifest and the small tensors."""
    import safetensors.numpy

    inflater = zlib.decompressobj()
    inner = inflater.decompress(folded.tobytes(), limit)
    require(inflater.eof and not inflater.unused_data, "its folded tensors do not end")
    tensors = safetensors.numpy.load(inner)
    return tensors.pop(MANIFEST).tobytes().decode(), tensors
