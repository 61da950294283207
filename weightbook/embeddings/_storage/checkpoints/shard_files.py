"""Writes and reads a table's shards, each of which is a data file of a TensorFlow checkpoint.

docs/shard-format.md gives the names of the tensors.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import damage, files, tensor_files
from weightbook.embeddings._storage import schema
from weightbook.embeddings._storage.schema import Chunk, Header, StoredTable
from weightbook.embeddings._table.table import PARTS

# Follows the table's path in the name of each of its tensors.
_MARKER = "/.DYNAMIC_TABLE/"
_HEADER_NAME = re.compile(rf"(.*){re.escape(_MARKER)}shard-\d+-of-(\d+)/header")
# TensorFlow's reader raises plain RuntimeError and ValueError as well as its own errors.
READ_ERRORS = tf.errors.OpError, RuntimeError, ValueError


def find_prefix(path: str) -> str | None:
    """`path` if it is a checkpoint's prefix, or else the checkpoint of a SavedModel or a folder."""
    prefixes = path, tf.io.gfile.join(path, "variables", "variables")
    found = next((each for each in prefixes if tf.io.gfile.exists(f"{each}.index")), None)
    return found or (tf.train.latest_checkpoint(path) if tf.io.gfile.isdir(path) else None)


def shard_name(path: str, shard: int, shards: int) -> str:
    """How the names of a shard's tensors start, for the table at `path` in the checkpoint."""
    return f"{path}{_MARKER}shard-{shard:05}-of-{shards:05}"


def shard_tensors(name: str, header: Header, chunks: Iterable[Chunk]) -> dict[str, Any]:
    """The tensors to write for the shard whose `shard_name` is `name`."""
    tensors: dict[str, Any] = {f"{name}/header": header.to_json()}
    sizes: dict[str, list[int]] = {part: [] for part in PARTS}
    for part, columns in chunks:
        chunk_name = f"{name}/{part}/{len(sizes[part])}"
        tensors |= {f"{chunk_name}/{column}": values for column, values in columns.items()}
        sizes[part].append(len(columns["keys"]))
    return tensors | {f"{name}/{part}/sizes": np.array(sizes[part], np.int64) for part in PARTS}


def write(prefix: str, tensors: Mapping[str, Any]) -> None:
    """Writes one data file and its index, to be merged into a checkpoint."""
    try:
        tensor_files.save_tensors(prefix, tensors)
    except tf.errors.OpError as error:
        raise OSError(
            f"Could not write {prefix}: {error.message}. Check the folder's permissions and free "
            "space; all workers must share it."
        ) from error


@dataclasses.dataclass(frozen=True)
class Shard:
    """What is known about a shard without reading its rows."""

    name: str
    file: str
    header: Header
    chunk_sizes: dict[str, list[int]]  # For each part.


class Reader:
    """Reads the tables of a checkpoint. Whatever is wrong with a shard, the error names its file.

    Attributes:
        tables: The number of shards of each table, by its path in the checkpoint.
        other_names: The names of the tensors that belong to no table.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if not tf.io.gfile.exists(f"{prefix}.index"):
            raise FileNotFoundError(f"{prefix}.index does not exist. Give a checkpoint's prefix.")
        with schema.reporting_damage(f"{prefix}.index", *READ_ERRORS):
            self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            self._dtypes = self._reader.get_variable_to_dtype_map()
        names = sorted(self._dtypes)
        headers = filter(None, map(_HEADER_NAME.fullmatch, names))
        self.tables = dict(sorted({match[1]: int(match[2]) for match in headers}.items()))
        self.other_names = [name for name in names if _MARKER not in name]

    def contents(
        self, path: str, into: int = 1, wanted: Sequence[int] = (0,), with_slots: bool = True
    ) -> StoredTable:
        """The table at `path`. By default, all of it.

        A worker that restores only the shards `wanted`, of a table that now has `into` shards,
        gets only the stored shards that can hold any of their keys.
        """
        # A key's shard is its hash modulo the number of shards. So an old and a new shard can
        # share keys only if they are equal modulo the greatest common divisor of the two numbers.
        divisor = math.gcd(self.tables[path], into)
        remainders = {shard % divisor for shard in wanted}
        numbers = [n for n in range(self.tables[path]) if n % divisor in remainders]
        shards = [self.shard(path, number) for number in numbers]
        first = shards[0] if shards else self.shard(path, 0)
        for shard in shards:
            with schema.reporting_damage(shard.file):
                if shard.header != first.header:
                    raise damage.Damaged(f"its header is not that of {first.file}")
        header = first.header
        if not with_slots:
            header = dataclasses.replace(header, slots={}, optimizer=None)
        return StoredTable(
            first.file, header, lambda: (x for shard in shards for x in self._chunks(header, shard))
        )

    def name_of(self, path: str) -> str:
        """The name of the layer whose table is at `path`."""
        if path not in self.tables:
            raise ValueError(
                f"{self.prefix} has no shards for {path}. Of a save on several workers, only the "
                "chief's checkpoint is whole: restore that one."
            )
        return self.shard(path, 0).header.name

    def shard(self, path: str, number: int) -> Shard:
        name, file = shard_name(path, number, self.tables[path]), self._file_of(path, number)
        header, _ = schema.parse_header(self._array(f"{name}/header", file), file)
        with schema.reporting_damage(file):
            sizes = {part: self._array(f"{name}/{part}/sizes", file).tolist() for part in PARTS}
        return Shard(name, file, header, sizes)

    def other_tensor(self, name: str) -> tf.Tensor:
        """One of `other_names`. NumPy cannot hold them all: one may be a data set's position."""
        with schema.reporting_damage(self.prefix, *READ_ERRORS):
            return tensor_files.load_tensor(self.prefix, name, self._dtypes[name])

    def _chunks(self, header: Header, shard: Shard) -> Iterator[Chunk]:
        def column(part: str, number: int, name: str) -> np.ndarray:
            return self._array(f"{shard.name}/{part}/{number}/{name}", shard.file)

        counts = {part: len(sizes) for part, sizes in shard.chunk_sizes.items()}
        return header.read_chunks(shard.file, counts, column)

    def _array(self, name: str, file: str) -> Any:
        try:
            with schema.reporting_damage(file, *READ_ERRORS):
                return self._reader.get_tensor(name)
        except ValueError:
            if tf.io.gfile.exists(file):
                raise
            raise FileNotFoundError(
                f"{file} is missing, and it holds a table's shard. No table was changed; put the "
                "file back, or use an earlier checkpoint."
            ) from None

    def _file_of(self, path: str, shard: int) -> str:
        """The data file that holds a shard. TensorFlow's reader knows it, but does not tell."""
        # The shards come first, sorted by their tables' paths, and then the other tensors.
        number = shard + sum(count for other, count in self.tables.items() if other < path)
        total = sum(self.tables.values()) + 1
        # The other tensors usually take one file, but may take more. An earlier save under this
        # prefix may also have left files whose names end in another total.
        seen = collections.Counter(int(file[-5:]) for file in files.data_files(self.prefix))
        if seen and total not in seen:
            total = seen.most_common(1)[0][0]
        return f"{self.prefix}.data-{number:05}-of-{total:05}"
