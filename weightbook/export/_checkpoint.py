"""TensorFlow checkpoints that hold codebooks in place of kernels."""

import collections
import itertools
import json
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _assets, _codebooks, _model, _packed_file
from weightbook._base import files, tensor_files
from weightbook._base.damage import check_version, reporting_damage, require
from weightbook._codebooks import Codebook
from weightbook._packed_file import manifest
from weightbook.distribute._cluster.chief import chief_writes
from weightbook.export import _filling, _reading
from weightbook.quantization._record import (
    check_record,
    check_recordable,
    quantization_record,
    restore_ranges,
)

FORMAT_VERSION = 4
_MANIFEST, _ASSETS = "weightbook.manifest", "weightbook.assets"


@chief_writes
def save_checkpoint(model: keras.Layer, prefix: files.Path) -> str:
    """Writes a TensorFlow checkpoint with replica 0's centroids, indices and other weights.

    >>> prefix = wb.export.save_checkpoint(wb.cluster_weights(model, 4), "checkpoints/mlp")
    >>> dict(tf.train.list_variables(prefix))["hidden/kernel/centroids"]
    [4]

    A clustered weight becomes `KEY/centroids` and `KEY/indices`, and any other is stored
    under its key. Vocabularies and a quantized model's ranges are kept. Latent values and the
    optimizer are left out.

    Returns:
        The prefix, as a string.
    """
    _model.check_model(model)
    _reading.check_no_table(model, "A checkpoint of codebooks")
    check_recordable(model, "A checkpoint of codebooks")
    prefix = _as_prefix(prefix)
    entries, tensors = [], {}
    for item in _reading.read(model):
        key, content = item.weight.key, item.content
        entry = manifest.new_entry(key, item.weight.variable)
        if isinstance(content, Codebook):
            entries.append(entry | manifest.spec_fields(content.spec))
            # The centroids are stored as `Codebook` has them, with a row for each codebook.
            for role, array in content.arrays.items():
                array = content.centroids if role == "centroids" else array
                tensors[_tensor_name(key, role)] = tf.constant(array)
        else:
            entries.append(entry | {"encoding": "raw"})
            tensors[key] = tf.constant(content)
    fields = {"version": FORMAT_VERSION, "weights": entries}
    if record := quantization_record(model):
        fields["quantization"] = record
    tensors[_MANIFEST] = tf.constant(json.dumps(fields))
    if assets := _assets.to_bytes(model):
        tensors[_ASSETS] = tf.constant(assets)
    _write(tensors, prefix)
    return prefix


def restore_checkpoint(model: keras.Layer, prefix: files.Path) -> None:
    """Fills a clustered model, under any number of replicas, or the original architecture.

    >>> prefix = wb.export.save_checkpoint(wb.cluster_weights(model, 4), "checkpoints/mlp")
    >>> wb.export.restore_checkpoint(model, prefix)
    >>> len(np.unique(model.get_layer("hidden").kernel))
    4

    Raises:
        ValueError: If the checkpoint is damaged or fits another model, which is then unchanged.
    """
    _model.check_model(model)
    prefix = _as_prefix(prefix).removesuffix(".index")
    if not tf.io.gfile.exists(f"{prefix}.index"):
        raise FileNotFoundError(f"{prefix}.index does not exist. Give the prefix that was saved.")
    with _reporting_damage(prefix):
        reader = _Reader(prefix)
        fields = json.loads(reader.text(_MANIFEST) or "null")
        assets = _assets.from_bytes(reader.text(_ASSETS))
    if fields is None:
        raise ValueError(
            f"{prefix} was not written by save_checkpoint. Restore it with tf.train.Checkpoint."
        )
    with reporting_damage(prefix):
        check_version(prefix, fields["version"], FORMAT_VERSION)
        stored = [_packed_file.StoredWeight.of(entry, reader.load) for entry in fields["weights"]]
    pairs = _filling.match(model, stored, prefix)
    _filling.check(pairs, prefix)
    _assets.check(model, assets, prefix)
    if quantized := fields.get("quantization"):
        check_record(model, quantized, prefix, wraps=False)
        restore_ranges(model, quantized)
    _filling.fill(model, pairs, prefix)
    _assets.restore(model, assets)


def _tensor_name(key: str, role: str) -> str:
    # The name follows the attribute of `Grouping` and `Grid`.
    return f"{key}/{'scales' if role.endswith('_scales') else role}"


def _as_prefix(prefix: files.Path) -> str:
    prefix = files.as_path(prefix, "prefix")
    if not os.path.basename(prefix):
        raise ValueError(f"prefix must end in a name, such as {prefix}model; got {prefix}.")
    return prefix


def _reporting_damage(prefix: str) -> Any:
    # TensorFlow's reader raises plain RuntimeError and ValueError as well.
    return reporting_damage(prefix, tf.errors.OpError, RuntimeError, ValueError)


class _Reader:
    """Reads and checks the tensors of a checkpoint."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        self._dtypes = self._reader.get_variable_to_dtype_map()
        self._shapes = {n: tuple(s) for n, s in self._reader.get_variable_to_shape_map().items()}
        # For each key, the shapes of its tensors by the last part of their names.
        self._shapes_under: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for name, shape in self._shapes.items():
            key, _, role = name.rpartition("/")
            self._shapes_under[key][role] = shape

    def text(self, name: str) -> bytes:
        """A tensor of one string. It is empty if the checkpoint has none of this name."""
        return self.get(name, (), "string") if name in self._shapes else b""

    def get(self, name: str, shape: tuple[int, ...], dtype: str) -> Any:
        """Reads a tensor, once its shape and type are known to be as expected."""
        require(name in self._shapes, f"{name} is missing")
        fits = self._shapes[name] == shape and self._dtypes[name].name == dtype
        require(fits, f"{name} claims the shape {list(self._shapes[name])}")
        return self._reader.get_tensor(name)

    def load(self, entry: manifest.Entry) -> _codebooks.Content:
        with _reporting_damage(self._prefix):
            key, shape, dtype = manifest.key_shape_dtype(entry)
            if entry["encoding"] == "raw":
                return np.asarray(self.get(key, shape, dtype))
            require(entry["encoding"] in manifest.KINDS, f"{key} has an unknown encoding")
            spec, arrays = manifest.read_spec(entry, self._shapes_under[key]), {}
            for role, array in spec.arrays().items():
                shape = spec.table_shape if role == "centroids" else array.shape
                arrays[role] = np.asarray(self.get(_tensor_name(key, role), shape, array.dtype))
            if "centroids" in arrays:
                arrays["centroids"] = spec.from_table(arrays["centroids"])
            return manifest.checked_codebook(key, spec, arrays)


def _write(tensors: dict[str, tf.Tensor], prefix: str) -> None:
    """Replaces a checkpoint, though it is several files, in one step.

    The name of a data file includes how many there are, as in `data-00000-of-00002`. With a count
    that is not in use, the new data can sit beside the old until the new index replaces the old.
    """
    old = files.data_files(prefix)
    count = next(n for n in itertools.count(1) if not any(f.endswith(f"{n:05}") for f in old))
    with files.staging(prefix) as staged:
        parts = [f"{staged}-part{i}" for i in range(count)]
        tensor_files.save_tensors(parts[0], tensors)
        for i in range(1, count):  # A data file is counted only if it holds a tensor.
            tensor_files.save_tensors(parts[i], {f"weightbook.shard_{i}": i})
        tensor_files.merge(parts, staged)
        for file in [*files.data_files(staged), f"{staged}.index"]:
            files.move_file(file, prefix + file.removeprefix(staged))
    for file in old:
        tf.io.gfile.remove(file)
