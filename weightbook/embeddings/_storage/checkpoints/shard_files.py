"""A table's shards among the files of a TensorFlow checkpoint. See docs/shard-format.md."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook.embeddings._storage import schema as _contents
from weightbook.embeddings._storage.schema import PARTS, Chunk, Contents, Header

MARK = "/.DYNAMIC_TABLE/"
_HEADER = re.compile(rf"(.*){re.escape(MARK)}shard-\d+-of-(\d+)/header")
# The reader raises plain RuntimeError as well.
_ERRORS = tf.errors.OpError, RuntimeError


def shard_name(table: str, shard: int, shards: int) -> str:
    return f"{table}{MARK}shard-{shard:05}-of-{shards:05}"


def tensors_of(name: str, header: Header, chunks: Iterable[Chunk]) -> dict[str, Any]:
    """What the file of the shard `name` holds."""
    tensors: dict[str, Any] = {f"{name}/header": header.to_json()}
    sizes: dict[str, list[int]] = {part: [] for part in PARTS}
    for part, columns in chunks:
        tensors |= {f"{name}/{part}/{len(sizes[part])}/{n}": x for n, x in columns.items()}
        sizes[part].append(len(columns["keys"]))
    return tensors | {f"{name}/{part}/sizes": np.array(sizes[part], np.int64) for part in PARTS}


def write(prefix: str, tensors: Mapping[str, Any]) -> None:
    """Writes one data file and its index, to be merged into a checkpoint."""
    try:
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[tf.convert_to_tensor(tensor) for tensor in tensors.values()],
        )
    except tf.errors.OpError as error:
        raise OSError(
            f"Could not write {prefix}: {error.message}. Check the folder's permissions and free "
            "space; all workers must share it."
        ) from error


@dataclasses.dataclass(frozen=True)
class Shard:
    name: str
    file: str
    header: Header
    sizes: dict[str, list[int]]  # Of each part's chunks.


class Reader:
    """Reads the tables of a checkpoint. Whatever is wrong with a shard, the error names its file.

    Attributes:
        tables: The number of shards of each table, by its path in the checkpoint.
        others: The names of the tensors that belong to no table.
    """

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if not tf.io.gfile.exists(f"{prefix}.index"):
            raise FileNotFoundError(f"{prefix}.index does not exist. Give a checkpoint's prefix.")
        with _contents.reading(f"{prefix}.index", *_ERRORS):
            self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            self._dtypes = self._reader.get_variable_to_dtype_map()
        names = sorted(self._dtypes)
        found = filter(None, map(_HEADER.fullmatch, names))
        self.tables = dict(sorted({match[1]: int(match[2]) for match in found}.items()))
        self.others = [name for name in names if MARK not in name]

    def any_tensor(self, name: str) -> tf.Tensor:
        """Also one that NumPy cannot hold, such as a data set's position."""
        with _contents.reading(self.prefix, *_ERRORS):
            return tf.raw_ops.RestoreV2(
                prefix=self.prefix,
                tensor_names=[name],
                shape_and_slices=[""],
                dtypes=[self._dtypes[name]],
            )[0]

    def tensor(self, name: str, file: str) -> Any:
        try:
            return self._reader.get_tensor(name)
        except (*_ERRORS, ValueError, IndexError) as error:
            if not tf.io.gfile.exists(file):
                raise FileNotFoundError(
                    f"{file} is missing, and it holds a table's shard. No table was changed; put "
                    "the file back, or use an earlier checkpoint."
                ) from None
            with _contents.reading(file):
                raise ValueError(getattr(error, "message", error)) from error

    def shard(self, table: str, shard: int) -> Shard:
        name, file = shard_name(table, shard, self.tables[table]), self._file(table, shard)
        text, *sizes = (self.tensor(f"{name}/{x}", file) for x in ("header", *map(_sizes, PARTS)))
        with _contents.reading(file):
            header, _ = _contents.parse_header(text)
            return Shard(
                name, file, header, {p: s.tolist() for p, s in zip(PARTS, sizes, strict=True)}
            )

    def contents(self, table: str, into: int = 1, wanted: Sequence[int] = (0,)) -> Contents:
        """The shards that can hold keys of the `wanted` ones, in a table of `into` shards."""
        if table not in self.tables:
            raise ValueError(
                f"{self.prefix} has no shards for {table}. Of a save on several workers, only the "
                "chief's checkpoint is whole: restore that one."
            )
        # A shard is a hash modulo their number, so two shards share keys only if this agrees.
        common = math.gcd(self.tables[table], into)
        classes = {shard % common for shard in wanted}
        shards = [self.shard(table, s) for s in range(self.tables[table]) if s % common in classes]
        first = shards[0] if shards else self.shard(table, 0)
        for shard in shards:
            if shard.header != first.header:
                with _contents.reading(shard.file):
                    raise ValueError(f"its header is not that of {first.file}")
        return Contents(first.file, first.header, lambda: self._chunks(shards))

    def _chunks(self, shards: list[Shard]) -> Iterator[Chunk]:
        for shard in shards:
            for part, sizes in shard.sizes.items():
                for i in range(len(sizes)):
                    columns = {
                        name: self.tensor(f"{shard.name}/{part}/{i}/{name}", shard.file)
                        for name in shard.header.columns(part)
                    }
                    with _contents.reading(shard.file):
                        shard.header.check(part, columns)
                    yield part, columns

    def _file(self, table: str, shard: int) -> str:
        """The shards come first, by their tables' paths, and then the other tensors."""
        number = shard + sum(count for path, count in self.tables.items() if path < table)
        least = sum(self.tables.values()) + 1
        totals = collections.Counter(int(file[-5:]) for file in files.data_files(self.prefix))
        # An earlier save under this prefix may have left files of another count.
        total = least if totals[least] or not totals else totals.most_common(1)[0][0]
        return f"{self.prefix}.data-{number:05}-of-{total:05}"


def _sizes(part: str) -> str:
    return f"{part}/sizes"
