"""Writes the safetensors file around packed weights, and says how large that file is."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightbook._base import files
from weightbook._packed_file import nesting
from weightbook._packed_file.manifest import Entry

FORMAT_VERSION = 6
_VERSION = {"version": FORMAT_VERSION}
# The manifest is the only item of metadata, since safetensors writes several in a varying order.
METADATA_KEY = "weightbook"
MANIFEST_CHECKSUM = "manifest.crc32"
# Far more than any model's config. It keeps a small forged file from inflating to fill the memory.
MAX_INFLATED_BYTES = 2**27

_LONGEST_CHECKSUM = 2**32 - 1
# safetensors pads its header to a multiple of eight bytes.
_MAX_PADDING = 7

# The tensors and the metadata of a safetensors file.
_Contents = tuple[dict[str, np.ndarray], dict[str, str]]


@dataclasses.dataclass(frozen=True)
class Asset:
    """A file or an array that a layer keeps outside its weights, such as a vocabulary.

    `layer` is the layer's position, depth first, among the model's layers that can have assets.
    """

    layer: int
    name: str
    is_file: bool
    data: np.ndarray


class PackedWriter:
    """Gathers a packed file in memory."""

    def __init__(self) -> None:
        self._tensors: dict[str, np.ndarray] = {}
        self._manifest: dict[str, Any] = _VERSION | {"weights": [], "assets": []}

    def add_weight(self, entry: Entry, tensors: dict[str, np.ndarray]) -> None:
        self._manifest["weights"].append(entry)
        for role, tensor in tensors.items():
            self._tensors[tensor_name(entry, role)] = np.asarray(tensor, order="C")

    def add_asset(self, asset: Asset) -> None:
        assets, data = self._manifest["assets"], asset.data
        fields = {"layer": asset.layer, "name": asset.name, "is_file": asset.is_file}
        if asset.is_file and data.size < MAX_INFLATED_BYTES:
            data = np.frombuffer(zlib.compress(data.tobytes(), 9), np.uint8)
            fields["deflated"] = True
        self._tensors[f"asset.{len(assets)}"] = np.asarray(data, order="C")
        assets.append(fields)

    def add_architecture(self, text: str) -> None:
        self._tensors["architecture"] = np.frombuffer(zlib.compress(text.encode(), 9), np.uint8)

    def add_compression(self, summary: dict[str, Any]) -> None:
        """Records what `compress` found for the whole model."""
        self._manifest["compression"] = summary

    def add_quantization(self, record: dict[str, Any]) -> None:
        """Records how a model was quantized, and the ranges of its activations."""
        self._manifest["quantization"] = record

    def write(self, path: str) -> None:
        import safetensors.numpy

        tensors, metadata = self._contents()
        with files.replacing(path) as staged:
            try:
                safetensors.numpy.save_file(tensors, staged, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error

    def size(self) -> int:
        """The size of the file that `write` would make."""
        return _size(*self._contents())

    def bound(self, largest: int) -> int:
        """The most that these contents take in a file of up to `largest` bytes, with any values."""
        text = _json(self._manifest | {"crc32": dict.fromkeys(self._tensors, _LONGEST_CHECKSUM)})
        # Each tensor has two offsets, which may gain all digits but one.
        spare = 2 * (len(str(largest)) - 1) * (len(self._tensors) + 1)
        return _size(*_with_manifest(text, self._tensors)) + spare + _MAX_PADDING

    def _contents(self) -> _Contents:
        text = self._manifest_text()
        small = {name: each for name, each in self._tensors.items() if nesting.can_nest(each)}
        large = {name: each for name, each in self._tensors.items() if name not in small}
        if (nested := nesting.nest(text, small, MAX_INFLATED_BYTES)) is not None:
            tensors, metadata = _with_manifest(_json(_VERSION), {nesting.NESTED: nested})
            before = _size(*_with_manifest(text, small))
            total = before + sum(tensor.nbytes for tensor in large.values())
            if nesting.saves_enough(before - _size(tensors, metadata), total):
                return large | tensors, metadata
        return _with_manifest(text, self._tensors)

    def _manifest_text(self) -> str:
        checksums = {name: checksum(tensor) for name, tensor in self._tensors.items()}
        return _json(self._manifest | {"crc32": checksums})


def _with_manifest(text: str, tensors: dict[str, np.ndarray]) -> _Contents:
    crc = np.array([zlib.crc32(text.encode())], np.uint32)
    return tensors | {MANIFEST_CHECKSUM: crc}, {METADATA_KEY: text}


def _size(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> int:
    import safetensors.numpy

    return len(safetensors.numpy.save(tensors, metadata))


def weight_bound(entry: Entry, tensors: Mapping[str, Any], largest: int) -> int:
    """The most that `add_weight` adds to `bound`. `tensors` are arrays, or their `ArraySpec`s."""
    writer, empty = PackedWriter(), PackedWriter().bound(largest)
    writer.add_weight(
        entry, {role: np.empty((0, *x.shape), x.dtype) for role, x in tensors.items()}
    )
    data = sum(tensor.nbytes for tensor in tensors.values())
    return writer.bound(largest) - empty + _MAX_PADDING + data


def tensor_name(entry: Entry, role: str) -> str:
    return f"{entry['key']}:{role}"


def checksum(tensor: np.ndarray) -> int:
    """Covers the type and shape too, which are in the safetensors header and not the manifest."""
    label = f"{tensor.dtype.name}{_json(tensor.shape)}"
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data, zlib.crc32(label.encode()))


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
