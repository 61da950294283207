"""TensorFlow checkpoints that hold codebooks in place of kernels."""

import functools
import itertools
import json
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _codebooks, _model, distribute
from weightbook._base import files
from weightbook._codebooks import MAX_CLUSTERS, Codebook
from weightbook.export import _fill, _grouped, _manifest, _read

FORMAT_VERSION = 1
_MANIFEST = "weightbook.manifest"


@distribute.chief_writes
def save_checkpoint(model: keras.Layer, prefix: files.Path) -> str:
    """Writes a TensorFlow checkpoint with replica 0's centroids, indices and other weights.

    A clustered weight becomes `KEY/centroids` and `KEY/indices`, and any other is stored
    under its key. Latent values and the optimizer are left out.

    Returns:
        The prefix, as a string.
    """
    _model.check_model(model)
    _read.check_no_table(model, "A checkpoint of codebooks")
    prefix = _as_prefix(prefix)
    entries, tensors = [], {}
    for item in _read.read(model):
        key = item.weight.key
        entry = _manifest.entry_of(key, item.weight.variable)
        if isinstance(book := item.content, Codebook):
            entries.append(entry | {"encoding": "codebook", "axis": book.axis})
            tensors[f"{key}/centroids"] = tf.constant(book.centroids)
            tensors[f"{key}/indices"] = tf.constant(book.indices)
            if grouping := book.grouping:
                entries[-1] |= {"encoding": "grouped", "bits": grouping.bits}
                for role in "groups", "scales", "columns":
                    if (part := getattr(grouping, role)) is not None:
                        tensors[f"{key}/{role}"] = tf.constant(part)
        else:
            entries.append(entry | {"encoding": "raw"})
            tensors[key] = tf.constant(item.content)
    tensors[_MANIFEST] = tf.constant(json.dumps({"version": FORMAT_VERSION, "weights": entries}))
    _write(tensors, prefix)
    return prefix


def restore_checkpoint(model: keras.Layer, prefix: files.Path) -> None:
    """Fills a clustered model, under any number of replicas, or the original architecture.

    Raises:
        ValueError: If the checkpoint is damaged or fits another model, which is then unchanged.
    """
    _model.check_model(model)
    prefix = _as_prefix(prefix).removesuffix(".index")
    if not tf.io.gfile.exists(f"{prefix}.index"):
        raise FileNotFoundError(f"{prefix}.index does not exist. Give the prefix that was saved.")
    with _reading(prefix):
        reader = _Reader(prefix)
        ours = reader.has(_MANIFEST)
        manifest = json.loads(reader.get(_MANIFEST, (), "string")) if ours else None
    if manifest is None:
        raise ValueError(
            f"{prefix} was not written by save_checkpoint. Restore it with tf.train.Checkpoint."
        )
    with _manifest.reading(prefix):
        _manifest.check_version(prefix, manifest["version"], FORMAT_VERSION)
        stored = [
            _fill.StoredWeight(*_manifest.header(entry), functools.partial(reader.load, entry))
            for entry in manifest["weights"]
        ]
    _fill.check(model, stored, prefix)
    _fill.fill(model, stored, prefix)


def _as_prefix(prefix: files.Path) -> str:
    prefix = files.as_path(prefix, "prefix")
    if not os.path.basename(prefix):
        raise ValueError(f"prefix must end in a name, such as {prefix}model; got {prefix}.")
    return prefix


def _reading(prefix: str) -> Any:
    # The reader raises plain RuntimeError and ValueError as well.
    return _manifest.reading(prefix, tf.errors.OpError, RuntimeError, ValueError)


class _Reader:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        self._shapes = self._reader.get_variable_to_shape_map()
        self._dtypes = self._reader.get_variable_to_dtype_map()

    def has(self, name: str) -> bool:
        return name in self._shapes

    def get(self, name: str, shape: tuple[int, ...], *dtypes: str) -> Any:
        """Reads a tensor, once its header is known to be as expected."""
        _manifest.require(self.has(name), f"{name} is missing")
        expected = tuple(self._shapes[name]) == shape and self._dtypes[name].name in dtypes
        _manifest.require(expected, f"{name} claims the shape {self._shapes[name]}")
        return self._reader.get_tensor(name)

    def load(self, entry: dict[str, Any]) -> _codebooks.Content:
        with _reading(self._prefix):
            key, shape, dtype = _manifest.header(entry)
            if entry["encoding"] == "raw":
                return np.asarray(self.get(key, shape, dtype))
            if entry["encoding"] == "grouped":
                return self._load_grouped(entry, key, shape)
            _manifest.require(entry["encoding"] == "codebook", f"{key} has an unknown encoding")
            indices = np.asarray(self.get(f"{key}/indices", shape, "uint8", "uint16"))
            table = tuple(self._shapes.get(f"{key}/centroids", ()))
            plausible = len(table) in (1, 2) and table[-1] <= MAX_CLUSTERS
            plausible &= len(table) < 2 or table[0] <= indices.size
            _manifest.require(plausible, f"{key}/centroids claims the shape {table}")
            return _manifest.codebook(entry, self.get(f"{key}/centroids", table, dtype), indices)

    def _load_grouped(self, entry: dict[str, Any], key: str, shape: tuple[int, ...]) -> Codebook:
        outer, channels, inner = _grouped.layout(entry)
        groups = self.get(f"{key}/groups", (channels,), "uint8")
        scales = self.get(f"{key}/scales", (channels,), "float16")
        name = f"{key}/columns"
        columns = self.get(name, (2, outer * inner), "float32") if self.has(name) else None
        grouping = _grouped.grouping(entry, groups, scales, columns)
        centroids = self.get(f"{key}/centroids", grouping.used().shape, "float32")
        indices = self.get(f"{key}/indices", shape, "uint8")
        return _grouped.codebook(entry, centroids, indices, grouping)


def _write(tensors: dict[str, tf.Tensor], prefix: str) -> None:
    """Replaces a checkpoint, though it is several files, in one step.

    The index names the data files by their count. With a count that is not in use, the new
    data can sit beside the old until the new index takes the old one's place.
    """
    old = files.data_files(prefix)
    count = next(n for n in itertools.count(1) if not any(f.endswith(f"{n:05}") for f in old))
    with files.staging(prefix) as staged:
        parts = [f"{staged}-part{i}" for i in range(count)]
        for i, part in enumerate(parts):
            # Files are counted only if they hold something.
            share = {f"weightbook.shard_{i}": tf.constant(i)} if i else tensors
            tf.raw_ops.SaveV2(
                prefix=part,
                tensor_names=list(share),
                shape_and_slices=[""] * len(share),
                tensors=list(share.values()),
            )
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=staged, delete_old_dirs=False
        )
        for file in [*files.data_files(staged), f"{staged}.index"]:
            files.move_file(file, prefix + file.removeprefix(staged))
    for file in old:
        tf.io.gfile.remove(file)
