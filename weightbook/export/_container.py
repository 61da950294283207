"""The safetensors file around packed weights: a manifest, tensors and their checksums."""

import contextlib
import functools
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from weightbook import _codebooks
from weightbook._base import files
from weightbook.export import _assets, _encoding, _fill, _manifest
from weightbook.export._manifest import require

FORMAT_VERSION = 1
_METADATA_KEY = "weightbook"
_MAX_ARCHITECTURE_BYTES = 2**27
_OTHER_FORMATS = {
    b"PK\x03\x04": "a .keras or zip file",
    b"\x89HDF": "an HDF5 file",
    b"TFL3": "a LiteRT file",
    b"GGUF": "a GGUF file",
}


class Writer:
    """Gathers a packed file in memory."""

    def __init__(self) -> None:
        self._tensors: dict[str, np.ndarray] = {}
        self._manifest: dict[str, Any] = {"version": FORMAT_VERSION, "weights": [], "assets": []}

    def add_weight(self, entry: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        self._manifest["weights"].append(entry)
        self._tensors |= {f"{entry['key']}:{role}": tensor for role, tensor in tensors.items()}

    def add_asset(self, asset: _assets.Asset) -> None:
        assets = self._manifest["assets"]
        self._tensors[f"asset.{len(assets)}"] = asset.data
        assets.append({"layer": asset.layer, "name": asset.name, "is_file": asset.is_file})

    def add_architecture(self, text: str) -> None:
        self._tensors["architecture"] = np.frombuffer(zlib.compress(text.encode(), 9), np.uint8)

    def add_compression(self, summary: dict[str, Any]) -> None:
        self._manifest["compression"] = summary

    @property
    def tensor_count(self) -> int:
        return len(self._tensors)

    def size(self) -> int:
        return len(safetensors.numpy.save(*self._contents()))

    def write(self, path: str) -> None:
        tensors, metadata = self._contents()
        with files.replacing(path) as staged:
            try:
                safetensors.numpy.save_file(tensors, staged, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error

    def _contents(self) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        tensors = {name: np.asarray(tensor, order="C") for name, tensor in self._tensors.items()}
        checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
        text = json.dumps(self._manifest | {"crc32": checksums}, separators=(",", ":"))
        tensors["manifest.crc32"] = np.array([zlib.crc32(text.encode())], np.uint32)
        # One key, since the library writes several in an order of its own choosing.
        return tensors, {_METADATA_KEY: text}


class Reader:
    """A packed file whose manifest has been checked. Each tensor is checked as it is read."""

    def __init__(self, path: str, file: Any) -> None:
        self.path, self._file = path, file
        text = (file.metadata() or {}).get(_METADATA_KEY, "")
        if not text and "manifest.crc32" not in file.keys():  # noqa: SIM118
            raise ValueError(f"{path} is a safetensors file, but not one that weightbook packed.")
        with self._reading():
            require(text, "its manifest is missing")
            stored = file.get_tensor("manifest.crc32")
            intact = stored.dtype == np.uint32 and stored.tolist() == [zlib.crc32(text.encode())]
            require(intact, "its manifest fails its checksum")
            self._manifest = json.loads(text)
        with _manifest.reading(path):
            _manifest.check_version(path, self._manifest["version"], FORMAT_VERSION)
            self.entries: list[dict[str, Any]] = self._manifest["weights"]
            self.weights = [self._stored(entry) for entry in self.entries]
            self.compression: dict[str, Any] | None = self._manifest.get("compression")
            listed = {*self._manifest["crc32"], "manifest.crc32"}
            require(listed == set(file.keys()), "its tensors are not those of its manifest")

    def architecture(self) -> Any:
        if "architecture" not in self._manifest["crc32"]:
            return None
        with self._reading():
            data = self._tensor("architecture").tobytes()
            return json.loads(zlib.decompressobj().decompress(data, _MAX_ARCHITECTURE_BYTES))

    def assets(self) -> list[_assets.Asset]:
        with self._reading():
            assets = [
                _assets.Asset(**fields, data=self._tensor(f"asset.{i}"))
                for i, fields in enumerate(self._manifest["assets"])
            ]
            for asset in assets:
                plain = type(asset.layer) is int and _assets.is_plain_name(asset.name)
                require(plain, f"it has an asset named {asset.name!r}")
        return assets

    def tensors(self, entry: dict[str, Any]) -> dict[str, np.ndarray]:
        """A weight's tensors, by role."""
        names = {role: f"{entry['key']}:{role}" for role in _encoding.ROLES}
        with self._reading():
            return {r: self._tensor(n) for r, n in names.items() if n in self._manifest["crc32"]}

    def _stored(self, entry: dict[str, Any]) -> _fill.StoredWeight:
        if entry["encoding"] not in _encoding.ENCODINGS:
            raise ValueError(
                f"{self.path} stores {entry['key']} as {entry['encoding']!r}, which this "
                "weightbook does not know. Upgrade weightbook."
            )
        return _fill.StoredWeight(*_manifest.header(entry), functools.partial(self._load, entry))

    def _load(self, entry: dict[str, Any]) -> _codebooks.Content:
        tensors = self.tensors(entry)
        with self._reading():
            return _encoding.decode(entry, tensors)

    def _tensor(self, name: str) -> np.ndarray:
        tensor = self._file.get_tensor(name)
        require(_checksum(tensor) == self._manifest["crc32"][name], f"{name} fails its checksum")
        return tensor

    def _reading(self) -> Any:
        return _manifest.reading(self.path, safetensors.SafetensorError, ValueError)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Reader]:
    with files.readable(path) as local:
        try:
            # Not mapped: a map would count as memory, and crash us if the file were cut meanwhile.
            file = safetensors.safe_open(local, "numpy", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} {_diagnosis(local, error)}.") from error
        with file:
            yield Reader(path, file)


def _checksum(tensor: np.ndarray) -> int:
    """Covers the type and shape too, which are in the safetensors header and not the manifest."""
    header = f"{tensor.dtype.name}{json.dumps(list(tensor.shape), separators=(',', ':'))}"
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data, zlib.crc32(header.encode()))


def _diagnosis(path: str, error: Exception) -> str:
    with open(path, "rb") as file:
        start = file.read(9)
    for magic, kind in _OTHER_FORMATS.items():
        if magic in (start[:4], start[4:8]):
            return f"is {kind}, not a packed file"
    if start[8:] not in (b"{", b""):
        return "is not a packed file, or its header is damaged"
    cut = os.path.getsize(path) < 8 + int.from_bytes(start[:8], "little")
    cause = "cut short" if cut or "not fully covered" in str(error) else "damaged"
    return f"is {cause} ({error}). Copy or save it again"
