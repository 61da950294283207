"""The files of TFRA's FileSystemSaver.

A variable has two files for each shard and rank: `STEM-keys` and `STEM-values`. They hold raw
little-endian arrays, with no header.
"""

import collections
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

gfile = tf.io.gfile

_FOLDER = "TFRADynamicEmbedding"
_FILE = re.compile(
    r"(?P<variable>.+)_mht_\d+of(?P<shards>\d+)_rank\d+_size(?P<ranks>\d+)-(?:keys|values)"
)
# The counts of shards and ranks come from file names, and a wrong one must not exhaust the memory.
_MAX_FILES = 2**20
# TFRA writes a string as it lies in memory. Its first byte is four times its length, plus a tag
# that is 0 if its bytes follow. A longer string is only an address.
_STRING, _MAX_STRING_BYTES = np.dtype([("tag", "u1"), ("data", "V23")]), 22


class KeyValueFiles:
    """The variables in one folder, whose types the user has named.

    Attributes:
        variables: For each variable, the stems of the files that it should have.
    """

    def __init__(self, directory: str, key_dtype: str, value_dtype: str) -> None:
        self.path = _find_folder(directory)
        self.variables = _stems_by_variable(self.path)
        self._key_dtype, self._value_dtype = key_dtype, value_dtype
        self._key_type = _STRING if key_dtype == "string" else np.dtype(key_dtype)
        self._value_type = np.dtype(tf.as_dtype(value_dtype).as_numpy_dtype)

    def has_strings(self, variable: str) -> bool:
        return self._key_dtype == "string"

    def check(self, variable: str, width: int) -> None:
        """The files have no header, so their sizes are all that can be checked."""
        for stem in self.variables[variable]:
            paths = f"{stem}-keys", f"{stem}-values"
            for file in (path for path in paths if not gfile.exists(path)):
                raise FileNotFoundError(
                    f"{file} is missing. The table is unchanged; copy every file."
                )
            keys_size, values_size = (gfile.stat(path).length for path in paths)
            count, remainder = divmod(keys_size, self._key_type.itemsize)
            if remainder or values_size != count * width * self._value_type.itemsize:
                raise ValueError(
                    f"{stem}-values has {values_size} bytes, and {stem}-keys has {keys_size}, "
                    f"which are not {self._key_dtype} keys with {width} {self._value_dtype} values "
                    "each. A file is cut short, the table needs another width, or key_dtype and "
                    "value_dtype must name other types. The table is unchanged."
                )

    def read(
        self, variable: str, width: int, count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and their values, `count` at a time."""
        for stem in self.variables[variable]:
            with (
                gfile.GFile(f"{stem}-keys", "rb") as keys_file,
                gfile.GFile(f"{stem}-values", "rb") as values_file,
            ):
                while data := keys_file.read(count * self._key_type.itemsize):
                    ids = np.frombuffer(data, self._key_type)
                    data = values_file.read(len(ids) * width * self._value_type.itemsize)
                    values = np.frombuffer(data, self._value_type).reshape(-1, width)
                    yield _strings(ids, stem) if self.has_strings(variable) else ids, values


def _strings(records: np.ndarray, stem: str) -> np.ndarray:
    lengths, tags = np.divmod(records["tag"], 4)
    if tags.any() or (lengths > _MAX_STRING_BYTES).any():
        raise ValueError(
            f"{stem}-keys does not hold all of its strings: FileSystemSaver loses those of more "
            f"than {_MAX_STRING_BYTES} bytes. The table is unchanged; save it without that saver."
        )
    return np.array([x[:n] for x, n in zip(records["data"].tolist(), lengths, strict=True)], object)


def _find_folder(directory: str) -> str:
    """The folder with the files: `directory`, or the one that TFRA made inside it."""
    names = [name.rstrip("/") for name in gfile.listdir(directory)]
    if any(map(_FILE.fullmatch, names)):
        return directory
    steps = [match[1] for name in names if (match := re.fullmatch(rf"{_FOLDER}-(\d+)", name))]
    latest = [f"{_FOLDER}-{max(steps, key=int)}"] if steps else []
    inside = (gfile.join(directory, name) for name in (*latest, _FOLDER, f"variables/{_FOLDER}"))
    return next(filter(gfile.isdir, inside), directory)


def _stems_by_variable(folder: str) -> dict[str, list[str]]:
    """The stems of all the files that each variable should have, whether or not they exist."""
    counts: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
    for match in filter(None, map(_FILE.fullmatch, gfile.listdir(folder))):
        counts[match["variable"]].add((int(match["shards"]), int(match["ranks"])))
    stems = {}
    for variable, found in counts.items():
        (shards, ranks), *others = found
        if others or shards * ranks > _MAX_FILES:
            raise ValueError(
                f"{folder} has files of {variable} for the shard and rank counts {sorted(found)}. "
                "Keep those of one save."
            )
        stems[variable] = [
            gfile.join(folder, f"{variable}_mht_{shard + 1}of{shards}_rank{rank}_size{ranks}")
            for rank in range(ranks)
            for shard in range(shards)
        ]
    return stems
