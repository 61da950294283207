"""TFRA's default: each shard of a variable is two tensors in an ordinary checkpoint."""

import collections
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from weightbook.embeddings._storage import schema
from weightbook.embeddings._storage.checkpoints import shard_files

# The first is the name in a checkpoint of objects, and the second in one of TensorFlow 1.
_KEYS = re.compile(
    r"(?:.*/)?tables_of_(?P<object>[^/]+)/\d+/\.ATTRIBUTES/table-keys"
    r"|(?:.*/)?(?P<plain>[^/]+)_mht_\d+of\d+-keys"
)


class Checkpoint:
    """The variables of TFRA in one checkpoint.

    Attributes:
        variables: For each variable, how the names of each of its shards' tensors start.
    """

    def __init__(self, prefix: str) -> None:
        self.path = prefix
        with schema.reporting_damage(prefix, *shard_files.READ_ERRORS):
            self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
            self._shapes = self._reader.get_variable_to_shape_map()
            self._dtypes = self._reader.get_variable_to_dtype_map()
        self.variables: dict[str, list[str]] = collections.defaultdict(list)
        for match in filter(None, map(_KEYS.fullmatch, sorted(self._shapes))):
            # A checkpoint writes a slash as ".S" and a dot as "..". Files have "_" for a slash.
            name = re.sub(r"\.(.)", lambda m: m[1].replace("S", "/"), match["object"] or "")
            stems = self.variables[(name or match["plain"]).replace("/", "_")]
            stems.append(match[0].removesuffix("-keys"))

    def has_strings(self, variable: str) -> bool:
        return self._dtypes[f"{self.variables[variable][0]}-keys"] == tf.string

    def check(self, variable: str, width: int) -> None:
        stems = self.variables[variable]
        if len(owners := {re.sub(r"/\d+/\.ATTRIBUTES/table$|_mht_.*", "", x) for x in stems}) > 1:
            raise ValueError(
                f"{self.path} has several tables called {variable}: {sorted(owners)}. Save a "
                "checkpoint with only one of them."
            )
        for stem in stems:
            shape, dtype = self._shapes.get(f"{stem}-values"), self._dtypes.get(f"{stem}-values")
            if shape != [*self._shapes[f"{stem}-keys"], width] or not dtype.is_floating:
                raise ValueError(
                    f"{self.path} has {variable} as {dtype and dtype.name} of shape {shape}, and "
                    f"the table needs floats of width {width}. It is unchanged."
                )

    def read(
        self, variable: str, width: int, count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and their values, `count` at a time. One shard is in memory at once."""
        for stem in self.variables[variable]:
            with schema.reporting_damage(self.path, *shard_files.READ_ERRORS):
                ids, values = (self._reader.get_tensor(f"{stem}-{x}") for x in ("keys", "values"))
            for start in range(0, len(ids), count):
                yield ids[start : start + count], values[start : start + count]
