"""Writes the safetensors file around packed weights, and says how large that file is."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightbook._base import files
from weightbook._codebooks.packed_file import folding
from weightbook._codebooks.packed_file.manifest import Entry

FORMAT_VERSION = 6
# The manifest is the only item of metadata, since safetensors writes several in a varying order.
METADATA_KEY = "weightbook"
MANIFEST_CHECKSUM = "manifest.crc32"
# Far more than any model's config. It keeps a small forged file from inflating to fill the memory.
MAX_INFLATED_BYTES = 2**27

# A safetensors file starts with the length of its header in this many bytes, and pads the header
# to a multiple of them.
_WORD = 8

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
        self._manifest: dict[str, Any] = {"version": FORMAT_VERSION, "weights": [], "assets": []}

    def add_weight(self, entry: Entry, tensors: dict[str, np.ndarray]) -> None:
        self._manifest["weights"].append(entry)
        self._tensors |= {tensor_name(entry, role): tensor for role, tensor in tensors.items()}

    def add_asset(self, asset: Asset) -> None:
        assets, data = self._manifest["assets"], asset.data
        fields = {"layer": asset.layer, "name": asset.name, "is_file": asset.is_file}
        if asset.is_file and data.size < MAX_INFLATED_BYTES:
            data = np.frombuffer(zlib.compress(data.tobytes(), 9), np.uint8)
            fields["deflated"] = True
        self._tensors[f"asset.{len(assets)}"] = data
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
        """The exact size of the file that `write` would make, without making it."""
        return _size(*self._contents())

    def size_bound(self, largest: int) -> int:
        """The most that the present contents take once weights are added. See `weight_bound`."""
        unfolded = _size(*_with_manifest(*self._unfolded()))
        # Each tensor has two offsets, which may gain digits. The header's padding may grow too.
        return unfolded + 2 * len(str(largest)) * (len(self._tensors) + 1) + _WORD

    def _contents(self) -> _Contents:
        text, tensors = self._unfolded()
        contents = _with_manifest(text, tensors)
        size = _size(*contents)
        header = size - sum(tensor.nbytes for tensor in tensors.values())
        if folding.saves_enough(header, size) and (
            fewer := folding.fold(text, tensors, MAX_INFLATED_BYTES)
        ):
            folded = _with_manifest(_json({"version": FORMAT_VERSION}), fewer)
            if folding.saves_enough(size - _size(*folded), size):
                return folded
        return contents

    def _unfolded(self) -> tuple[str, dict[str, np.ndarray]]:
        """The manifest's text, and the tensors."""
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in self._tensors.items()}
        checksums = {name: checksum(tensor) for name, tensor in tensors.items()}
        return _json(self._manifest | {"crc32": checksums}), tensors


def _with_manifest(text: str, tensors: dict[str, np.ndarray]) -> _Contents:
    crc = np.array([zlib.crc32(text.encode())], np.uint32)
    return tensors | {MANIFEST_CHECKSUM: crc}, {METADATA_KEY: text}


def _size(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> int:
    import safetensors.numpy

    # The header of a file of empty tensors shows how safetensors names and orders them.
    empty = {name: np.empty(0, tensor.dtype) for name, tensor in tensors.items()}
    header, end = json.loads(safetensors.numpy.save(empty, metadata)[_WORD:]), 0
    for name in header:
        if name in tensors:
            start, end = end, end + tensors[name].nbytes
            header[name] |= {"shape": tensors[name].shape, "data_offsets": [start, end]}
    length = len(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())
    return _WORD + length + -length % _WORD + end


def weight_bound(entry: Entry, tensors: Mapping[str, Any], largest: int) -> int:
    """The most that `add_weight` adds to a file of at most `largest` bytes.

    `tensors` holds arrays or their `ArraySpec`s. Each checksum, offset and type name is counted
    at its longest, so the bound holds whatever the tensors will contain.
    """
    manifest, header = _json(entry) + ",", ""
    for role, tensor in tensors.items():
        name = _json(tensor_name(entry, role))
        fields = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [largest, largest]}
        manifest += f"{name}:{2**32},"
        header += f"{name}:{_json(fields)},"
    # The manifest is a string inside the JSON header, so its quotes are escaped there.
    escaped = _json(manifest)[1:-1]
    return len(escaped) + len(header) + sum(tensor.nbytes for tensor in tensors.values())


def compression_bound(summary: dict[str, Any]) -> int:
    """The most that `add_compression` adds to a file."""
    return len(_json(_json({"compression": summary})))


def tensor_name(entry: Entry, role: str) -> str:
    return f"{entry['key']}:{role}"


def checksum(tensor: np.ndarray) -> int:
    """Covers the type and shape too, which are in the safetensors header and not the manifest."""
    label = f"{tensor.dtype.name}{_json(tensor.shape)}"
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data, zlib.crc32(label.encode()))


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
