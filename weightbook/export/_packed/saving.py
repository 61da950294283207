"""`save_packed`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from weightbook import _assets, _model, _packed_file, _stacking, quantization
from weightbook._base import arguments, files
from weightbook._codebooks import Codebook
from weightbook._packed_file import Rounded, manifest
from weightbook._packed_file.manifest import Entry
from weightbook.clustering._wrapper import compression_record
from weightbook.distribute._cluster.chief import chief_writes
from weightbook.export import _reading
from weightbook.export._packed import architecture
from weightbook.quantization._record import check_recordable, quantization_record

# The settings that training needs, and that a codebook's shape does not tell.
_TRAINING_SETTINGS = "preserve_sparsity", "cluster_gradient_aggregation", "max_bytes"


@chief_writes
def save_packed(
    model: keras.Layer,
    path: files.Path,
    *,
    codebook_dtype: str | None = None,
    entropy_coding: bool = False,
) -> None:
    """Writes a safetensors file with the architecture, and each index at its true width.

    The zeros of a pruned weight take about their entropy.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> wb.export.save_packed(clustered, "mlp.safetensors")
    >>> import safetensors.numpy
    >>> tensors = safetensors.numpy.load_file("mlp.safetensors")
    >>> tensors["hidden/kernel:indices"].nbytes  # For 128 weights, at 2 bits each.
    32

    Args:
        model: A clustered model, or a stripped one.
        path: The file, usually ending in `.safetensors`.
        codebook_dtype: `"float32"`, `"float16"` or `"int8"`; by default the weights' own type.
            This rounds the centroids of `model` itself, so that it computes what is saved.
        entropy_coding: Compress the indices further, which helps if some clusters are rare.
    """
    _model.check_model(model)
    _reading.check_no_table(model, "A packed file")
    check_recordable(model, "A packed file")
    path, entropy_coding = files.as_path(path), arguments.flag("entropy_coding", entropy_coding)
    if codebook_dtype is not None:
        arguments.one_of("codebook_dtype", codebook_dtype, _packed_file.CODEBOOK_TYPES)
    if codebook_dtype and quantization.bits(model):
        raise ValueError(f"{model.name} is quantized, which rounds it. Leave out codebook_dtype.")

    _stacking.keep_within_bytes(model)
    writer, stripped_to_round = writer_without_weights(model), []
    with _centroids_rounded(model, codebook_dtype) as rounded:
        for item in _reading.read(model, drops_zeros=True):
            key, content = item.weight.key, item.content
            rounds_here = codebook_dtype and item.clustered is None
            if rounds_here and isinstance(content, Codebook) and content.grid is None:
                rounded[key] = _packed_file.round_centroids(key, content.centroids, codebook_dtype)
            entry, tensors = encode(item, rounded.get(key), entropy_coding)
            writer.add_weight(*_packed_file.without_zeros(entry, tensors, content, entropy_coding))
            if rounds_here and key in rounded:
                stripped_to_round.append((item.weight.variable, entry, tensors))
        writer.write(path)
    # A stripped model has no centroids to round, so it gets the saved values once saving is done.
    for variable, entry, tensors in stripped_to_round:
        _stacking.assign_weight(variable, _packed_file.decode_weight(entry, tensors))


def writer_without_weights(model: keras.Layer) -> _packed_file.PackedWriter:
    """A packed file with everything but the weights."""
    writer = _packed_file.PackedWriter()
    for asset in _assets.collect(model):
        writer.add_asset(asset)
    if config := architecture.to_json(model):
        writer.add_architecture(config)
    if record := compression_record(model):
        writer.add_compression(record["summary"])
    if record := quantization_record(model):
        writer.add_quantization(record)
    return writer


@contextlib.contextmanager
def _centroids_rounded(model: keras.Layer, dtype: str | None) -> Iterator[dict[str, Rounded]]:
    """Rounds the centroids of the clustered weights, and puts them back if saving fails.

    This comes before the indices are read, because it can move a value to another cluster.
    """
    weights = _stacking.clustered_weights(model) if dtype else {}
    rounded = {}
    with contextlib.ExitStack() as undo:
        for key, weight in weights.items():
            if isinstance(weight, _stacking.GridWeight):  # It stores no centroids.
                continue
            if weight.is_custom:
                raise ValueError(f"{key} has its own ClusteringAlgorithm. Strip the model first.")
            centroids = weight.all_centroids()
            rounded[key] = _packed_file.round_centroids(key, centroids, dtype)
            undo.callback(functools.partial(weight.assign_centroids, centroids))
            weight.assign_centroids(rounded[key].values().astype(centroids.dtype))
        yield rounded
        undo.pop_all()


def encode(
    item: _reading.ModelWeight, centroids: Rounded | None = None, entropy_coding: bool = False
) -> tuple[Entry, dict[str, np.ndarray]]:
    """A weight's entry in the manifest and its tensors, with `centroids` in place of its own."""
    content = item.content
    entry = manifest.new_entry(item.weight.key, item.weight.variable)
    if not isinstance(content, Codebook):
        return entry | {"encoding": "raw"} | item.notes, {"values": content}
    centroids = centroids or Rounded(content.centroids)
    content = content.with_arrays(centroids=content.spec.from_table(centroids.values()))
    fields, tensors = _packed_file.encode_codebook(content, centroids, entropy_coding)
    entry |= fields | item.statistics(content)
    if item.clustered and not item.clustered.is_custom:
        entry |= training_fields(item.clustered.settings)
    elif item.is_pruned:
        entry["training"] = {"preserve_sparsity": True}
    return entry, tensors


def training_fields(settings: _stacking.Settings) -> dict[str, Any]:
    """The fields of an entry that let `load_packed(clustered=True)` go on training the weight."""
    config = settings.to_config()
    fields = {name: config[name] for name in _TRAINING_SETTINGS if name in config}
    return {"training": fields} if fields else {}
