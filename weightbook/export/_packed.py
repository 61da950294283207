"""`save_packed` and `load_packed`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from weightbook import _model, clustering, distribute
from weightbook._base import arguments, files
from weightbook._codebooks import Codebook
from weightbook.clustering import can_be_grouped
from weightbook.export import (
    _architecture,
    _assets,
    _container,
    _encoding,
    _fill,
    _manifest,
    _read,
    _rounding,
    _statistics,
)

_TRAINING_SETTINGS = "preserve_sparsity", "cluster_gradient_aggregation"
_NOTES = "plan", "sensitivity", "error", "histogram"


@distribute.chief_writes
def save_packed(
    model: keras.Layer,
    path: files.Path,
    *,
    codebook_dtype: str | None = None,
    entropy_coding: bool = False,
) -> None:
    """Writes a safetensors file with the architecture, and each index at its true width.

    Args:
        model: A clustered model, or a stripped one.
        path: The file, usually ending in `.safetensors`.
        codebook_dtype: `"float32"`, `"float16"` or `"int8"`; by default the weights' own type.
            This rounds the centroids of `model` itself, so that it computes what is saved.
        entropy_coding: Compress the indices further, which helps most with sparse weights.
    """
    _model.check_model(model)
    _read.check_no_table(model, "A packed file")
    path, entropy_coding = files.as_path(path), arguments.flag("entropy_coding", entropy_coding)
    if codebook_dtype not in (None, *_rounding.CODEBOOK_TYPES):
        choices = ", ".join(_rounding.CODEBOOK_TYPES)
        raise ValueError(f"codebook_dtype must be one of {choices}; got {codebook_dtype!r}.")

    writer, stripped_weights = surroundings(model), []
    with _centroids_rounded(model, codebook_dtype) as rounded:
        for item in _read.read(model):
            entry, tensors = encode(item, rounded, codebook_dtype, entropy_coding)
            writer.add_weight(entry, tensors)
            if codebook_dtype and item.clustered is None and entry["encoding"] != "raw":
                stripped_weights.append((item.weight.variable, entry, tensors))
        writer.write(path)
    for variable, entry, tensors in stripped_weights:
        clustering.assign_weight(variable, _encoding.decode(entry, tensors))


def load_packed(
    path: files.Path,
    model: keras.Layer | None = None,
    *,
    clustered: bool = False,
    custom_objects: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a packed file. Nothing in a file can make this run code.

    Args:
        path: A file from `save_packed`.
        model: A built model to fill, plain or clustered. By default the stored architecture
            is built, and equals the stripped model bit for bit.
        clustered: Return a clustered model with the stored codebooks, to train on.
        custom_objects: Classes and functions that are not registered with Keras, by name.

    Raises:
        ValueError: If the file is damaged, newer, or fits another model, which is then unchanged.
    """
    path, clustered = files.as_path(path), arguments.flag("clustered", clustered)
    if model is not None:
        _model.check_model(model)
    with _container.opened(path) as file:
        assets, config = file.assets(), file.architecture()
        if model is not None:
            _fill.check(model, file.weights, path)
        elif config is None:
            raise ValueError(f"{path} has no architecture. Build the model and pass it as model.")
        else:
            for weight in file.weights:
                weight.load()  # Before anything is built to the sizes that the file claims.
            model = _architecture.build(config, file.weights, custom_objects, path)
            _fill.match(model, file.weights, path)
        if any(asset.layer >= len(_assets.layers_with_assets(model)) for asset in assets):
            raise ValueError(f"{path} fits another model: it has a vocabulary that has no layer.")
        plan = _plan_of(file, model) if clustered and not clustering.wrappers(model) else None

        _assets.restore(model, assets)
        _fill.fill(model, file.weights, path)
        if plan is not None:
            model = clustering.wrap_with_settings(model, plan)
            _fill.fill(model, file.weights, path)
        if isinstance(model, clustering.ClusterWeights):
            clustering.set_record(model, _record_of(file, model))
    return model


def surroundings(model: keras.Layer) -> _container.Writer:
    """A packed file with everything but the weights."""
    writer = _container.Writer()
    for asset in _assets.collect(model):
        writer.add_asset(asset)
    if architecture := _architecture.to_json(model):
        writer.add_architecture(architecture)
    if record := clustering.record_of(model):
        writer.add_compression(record["summary"])
    return writer


@contextlib.contextmanager
def _centroids_rounded(
    model: keras.Layer, dtype: str | None
) -> Iterator[dict[str, _rounding.Rounded]]:
    """Rounds the wrappers' centroids, and puts them back if saving fails.

    This comes first because it can move a value to another cluster.
    """
    weights = clustering.clustered_weights(model) if dtype else {}
    rounded = {}
    with contextlib.ExitStack() as undo:
        for key, weight in weights.items():
            if weight.is_custom:
                raise ValueError(f"{key} has its own ClusteringAlgorithm. Strip the model first.")
            centroids = weight.all_centroids()
            rounded[key] = _rounding.round_centroids(key, centroids, dtype)
            undo.callback(functools.partial(weight.assign_centroids, centroids))
            weight.assign_centroids(rounded[key].values().astype(centroids.dtype))
        yield rounded
        undo.pop_all()


def encode(
    item: _read.ModelWeight,
    rounded: dict[str, _rounding.Rounded],
    codebook_dtype: str | None,
    entropy_coding: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    key, variable, content = item.weight.key, item.weight.variable, item.content
    entry = _manifest.entry_of(key, variable)
    if not isinstance(content, Codebook):
        return entry | {"encoding": "raw"} | item.notes, {"values": content}
    centroids = rounded.get(key) or _rounding.round_centroids(
        key, content.centroids, codebook_dtype
    )
    content = dataclasses.replace(content, centroids=centroids.values().astype(variable.dtype))
    fields, tensors = _encoding.encode_codebook(content, centroids, entropy_coding)
    entry |= fields | _statistics.of_weight(item, content)
    if item.clustered and not item.clustered.is_custom:
        entry |= training_fields(item.clustered.settings)
    return entry, tensors


def training_fields(settings: clustering.Settings) -> dict[str, Any]:
    config = settings.to_config()
    fields = {name: config[name] for name in _TRAINING_SETTINGS if name in config}
    return {"training": fields} if fields else {}


def _record_of(file: _container.Reader, model: keras.Layer) -> dict[str, Any] | None:
    if file.compression is None:
        return None
    weights = _fill.match(model, file.weights, file.path)
    notes = {
        weight.key: {name: entry[name] for name in _NOTES if name in entry}
        for entry, weight in zip(file.entries, weights, strict=True)
        if "plan" in entry
    }
    return {"summary": file.compression, "weights": notes}


def _plan_of(file: _container.Reader, model: keras.Layer) -> clustering.SettingsByKey:
    """The settings under which the stored codebooks can go on training."""
    plan: clustering.SettingsByKey = {}
    weights = _fill.match(model, file.weights, file.path)
    for entry, stored, weight in zip(file.entries, file.weights, weights, strict=True):
        book, (tier, reason) = stored.load(), clustering.classify(weight)
        if not isinstance(book, Codebook) or tier is clustering.Tier.IMPOSSIBLE:
            plan[weight.key] = reason or "not clustered in the file"
        elif book.axis not in (None, clustering.channel_axes(weight)):
            plan[weight.key] = "clustered along another axis in the file"
        elif (grouping := book.grouping) is not None:
            grouped = clustering.GroupedSettings.of(grouping.bits, grouping.columns is not None)
            plan[weight.key] = grouped if can_be_grouped(weight) else "constrained, and in groups"
        else:
            with _manifest.reading(file.path, ValueError):
                options = dict(entry.get("training", {}), cluster_per_channel=bool(book.axis))
                options["number_of_clusters"] = book.centroids.shape[-1]
                plan[weight.key] = clustering.Settings(**clustering.parse_settings(options))
    return plan
