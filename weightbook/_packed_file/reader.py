"""Opens a packed file, and checks everything that is read from it."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._base import damage, files
from weightbook._base.damage import require
from weightbook._codebooks import Content, dense
from weightbook._packed_file import encoding, nesting, sparse, writer
from weightbook._packed_file.manifest import Entry, StoredWeight
from weightbook._packed_file.writer import MANIFEST_CHECKSUM, Asset

# The first bytes of files that users may pass by mistake.
_OTHER_FORMATS = {
    b"PK\x03\x04": "a .keras or zip file",
    b"\x89HDF": "an HDF5 file",
    b"TFL3": "a LiteRT file",
    b"GGUF": "a GGUF file",
}


def read_packed(path: files.Path) -> dict[str, np.ndarray]:
    """Reads the weights of a packed file as NumPy arrays. It needs neither TensorFlow nor Keras.

    >>> wb.export.save_packed(wb.cluster_weights(model, 4), "mlp.safetensors")
    >>> weights = wb.read_packed("mlp.safetensors")
    >>> list(weights)
    ['hidden/kernel', 'hidden/bias', 'logits/kernel', 'logits/bias']
    >>> weights["hidden/kernel"].shape, len(np.unique(weights["hidden/kernel"]))
    ((8, 16), 4)

    Args:
        path: A file from `save_packed`. Only a remote address, such as gs://, needs TensorFlow.

    Returns:
        Each weight by its key, in the model's order and in its own type, with the same bits that
        `load_packed` gives it. A bfloat16 weight has the type `ml_dtypes.bfloat16`.

    Raises:
        ValueError: If the file is damaged, newer, or not a packed file.
    """
    with open_packed(files.as_path(path)) as file:
        file.check_extras()
        return {weight.key: dense(weight.load()) for weight in file.weights}


@contextlib.contextmanager
def open_packed(path: str, name: str | None = None) -> Iterator["PackedReader"]:
    """`name` is what messages call the file, if not its path."""
    import safetensors

    with files.readable(path) as local:
        try:
            # Not memory-mapped: a map would count towards the process's memory, and would crash
            # it if the file were truncated meanwhile.
            file = safetensors.safe_open(local, "numpy", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{name or path} {_diagnosis(local, error)}.") from error
        with file:
            yield PackedReader(name or path, file, os.path.getsize(local))


class PackedReader:
    """A packed file whose manifest has been checked. Each tensor is checked as it is read.

    Attributes:
        size: The bytes in the file.
        weights: The weights, in the model's order. None has been read yet.
        compression: What `compress` recorded about the whole model, if anything.
        quantization: How the model was quantized, if it was.
    """

    def __init__(self, path: str, file: Any, size: int) -> None:
        self.path, self._file, self.size = path, file, size
        text, names = (file.metadata() or {}).get(writer.METADATA_KEY, ""), set(file.keys())
        if not text and MANIFEST_CHECKSUM not in names:
            raise ValueError(f"{path} is a safetensors file, but not one that weightbook packed.")
        with self._reporting_damage():
            require(text, "its manifest is missing")
            stored = file.get_tensor(MANIFEST_CHECKSUM)
            intact = stored.dtype == np.uint32 and stored.tolist() == [zlib.crc32(text.encode())]
            require(intact, "its manifest fails its checksum")
            self._manifest = json.loads(text)
        # A ValueError from here on asks for an upgrade, and must not be reported as damage.
        with damage.reporting_damage(path):
            damage.check_version(path, self._manifest["version"], writer.FORMAT_VERSION)
        self._inner: dict[str, np.ndarray] = {}
        if nesting.NESTED in names:
            with self._reporting_damage():
                nested = file.get_tensor(nesting.NESTED)
                text, self._inner = nesting.unnest(nested, writer.MAX_INFLATED_BYTES)
                self._manifest = json.loads(text)
            names = names - {nesting.NESTED} | self._inner.keys()
        with damage.reporting_damage(path):
            self.weights = [self._stored_weight(entry) for entry in self._manifest["weights"]]
            self.compression: dict[str, Any] | None = self._manifest.get("compression")
            self.quantization: dict[str, Any] | None = self._manifest.get("quantization")
            listed = {*self._manifest["crc32"], MANIFEST_CHECKSUM}
            require(listed == names, "its tensors are not those of its manifest")
        self._roles = collections.defaultdict(list)
        for key, _, role in (name.rpartition(":") for name in sorted(names) if ":" in name):
            self._roles[key].append(role)

    def architecture(self) -> Any:
        """The model's Keras config, or None if it could not be stored."""
        if "architecture" not in self._manifest["crc32"]:
            return None
        with self._reporting_damage():
            data = self._tensor("architecture").tobytes()
            return json.loads(zlib.decompressobj().decompress(data, writer.MAX_INFLATED_BYTES))

    def assets(self) -> list[Asset]:
        with self._reporting_damage():
            assets = [self._asset(i, **fields) for i, fields in enumerate(self._manifest["assets"])]
            for asset in assets:
                safe = type(asset.layer) is int and _stays_in_its_folder(asset.name)
                require(safe, f"it has an asset named {asset.name!r}")
        return assets

    def check_extras(self) -> None:
        """Checks the architecture and the assets, for a caller that reads only the weights."""
        self.assets()
        self.architecture()

    def read(self, entry: Entry) -> tuple[Content, int]:
        """A weight's content, and the bytes that its tensors take in the file."""
        with self._reporting_damage():
            roles = self._roles[entry["key"]]
            tensors = {role: self._tensor(writer.tensor_name(entry, role)) for role in roles}
            return sparse.decode_weight(entry, tensors), sum(t.nbytes for t in tensors.values())

    def _stored_weight(self, entry: Entry) -> StoredWeight:
        if entry["encoding"] not in (*encoding.ENCODINGS, *sparse.ENCODINGS):
            raise ValueError(
                f"{self.path} stores {entry['key']} as {entry['encoding']!r}, which this "
                "weightbook does not know. Upgrade weightbook."
            )
        weight = StoredWeight.of(entry, lambda entry: self.read(entry)[0])
        if entry["encoding"] != "coded":
            return weight
        # Loading reads a weight more than once, and decoding is slow. This keeps a byte a value.
        return dataclasses.replace(weight, load=functools.cache(weight.load))

    def _asset(self, number: int, deflated: bool = False, **fields: Any) -> Asset:
        data = self._tensor(f"asset.{number}")
        if deflated:
            inflater = zlib.decompressobj()
            inflated = inflater.decompress(data.tobytes(), writer.MAX_INFLATED_BYTES)
            require(inflater.eof, f"asset.{number} does not end")
            data = np.frombuffer(inflated, np.uint8)
        return Asset(**fields, data=data)

    def _tensor(self, name: str) -> np.ndarray:
        tensor = self._inner[name] if name in self._inner else self._file.get_tensor(name)
        intact = writer.checksum(tensor) == self._manifest["crc32"][name]
        require(intact, f"{name} fails its checksum")
        return tensor

    def _reporting_damage(self) -> Any:
        import safetensors

        return damage.reporting_damage(self.path, safetensors.SafetensorError, ValueError)


def _stays_in_its_folder(name: str) -> bool:
    """Whether a file of this name stays inside the folder that it is written to."""
    return all(part.strip(". ") and not set(part) & set("\\:\0") for part in name.split("/"))


def _diagnosis(path: str, error: Exception) -> str:
    """Why safetensors could not open a file, as the rest of a sentence about it."""
    with open(path, "rb") as file:
        start = file.read(9)  # The length of the header, and the brace that opens it.
    for magic, kind in _OTHER_FORMATS.items():
        if magic in (start[:4], start[4:8]):
            return f"is {kind}, not a packed file"
    if start[8:] not in (b"{", b""):
        return "is not a packed file, or its header is damaged"
    cut = os.path.getsize(path) < 8 + int.from_bytes(start[:8], "little")
    cause = "cut short" if cut or "not fully covered" in str(error) else "damaged"
    return f"is {cause} ({error}). Copy or save it again"
