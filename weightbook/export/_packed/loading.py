"""`load_packed`."""

from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _assets, _codebooks, _model, _packed_file, _stacking, _wrappers, clustering
from weightbook._base import arguments, files
from weightbook._base.damage import reporting_damage
from weightbook._codebooks import Codebook
from weightbook._packed_file import PackedReader, StoredWeight
from weightbook.clustering._model_wrapper import wrap_with_settings
from weightbook.clustering._wrapper import set_compression_record
from weightbook.export import _filling
from weightbook.export._packed import architecture
from weightbook.quantization._record import check_record, restore_ranges, wrap_from_record

# The fields of a weight's entry that `compress` wrote.
_NOTES = "plan", "sensitivity", "error", "histogram"


def load_packed(
    path: files.Path,
    model: keras.Layer | None = None,
    *,
    clustered: bool = False,
    custom_objects: Mapping[str, Any] | None = None,
) -> Any:
    """Loads a packed file. Nothing in a file can make this run code.

    >>> clustered = wb.cluster_weights(model, 4)
    >>> wb.export.save_packed(clustered, "mlp.safetensors")
    >>> loaded = wb.export.load_packed("mlp.safetensors")
    >>> type(loaded).__name__, np.allclose(loaded(x), clustered(x))
    ('Sequential', True)
    >>> trainable = wb.export.load_packed("mlp.safetensors", clustered=True)
    >>> list(wb.clustering.codebooks(trainable))
    ['hidden/kernel', 'logits/kernel']

    Args:
        path: A file from `save_packed`.
        model: A built model to fill, plain or clustered. By default the stored architecture
            is built, and equals the stripped model bit for bit.
        clustered: Return a clustered model with the stored codebooks and zeros, to train on.
            If the model was quantized, the result is too, and has its ranges.
        custom_objects: Classes and functions that are not registered with Keras, by name.

    Raises:
        ValueError: If the file is damaged, newer, or fits another model, which is then unchanged.
    """
    path, clustered = files.as_path(path), arguments.flag("clustered", clustered)
    if model is not None:
        _model.check_model(model)
    with _packed_file.open_packed(path) as file:
        # First everything that can fail, so that an error leaves the caller's model as it was.
        stored_assets, config = file.assets(), file.architecture()
        if model is None:
            model = _build(file, config, custom_objects)
            pairs = _filling.match(model, file.weights, path)
        else:
            pairs = _filling.match(model, file.weights, path)
            _filling.check(pairs, path)
        _assets.check(model, stored_assets, path)
        wraps = clustered and not _wrappers.wrappers(model)
        if quantized := file.quantization:
            check_record(model, quantized, path, wraps)
        elif wraps:
            settings = {own.key: _training_settings(stored, own, path) for stored, own in pairs}

        _filling.fill(model, pairs, path)
        _assets.restore(model, stored_assets)
        if quantized:
            model = wrap_from_record(model, quantized) if wraps else model
            restore_ranges(model, quantized)
        elif wraps:
            model = wrap_with_settings(model, settings)
            _assign_codebooks(pairs, path)
        if isinstance(model, clustering.ClusterWeights):
            set_compression_record(model, _compression_record(file, pairs))
    return model


def _build(file: PackedReader, config: Any, custom_objects: Mapping[str, Any] | None) -> Any:
    if config is None:
        raise ValueError(f"{file.path} has no architecture. Build the model and pass it as model.")
    for weight in file.weights:
        weight.load()  # Checks the sizes that the file claims, before anything is built to them.
    return architecture.build(config, file.weights, custom_objects, file.path)


def _training_settings(stored: StoredWeight, weight: _model.Weight, path: str) -> Any:
    """The settings to train a weight under, or a reason not to."""
    book, (tier, reason) = stored.load(), _stacking.classify(weight)
    if not isinstance(book, Codebook) and tier < _model.Tier.STATE and _codebooks.is_pruned(book):
        return _stacking.ZerosOnly()
    if not isinstance(book, Codebook) or tier is _model.Tier.IMPOSSIBLE:
        return _stacking.Skipped(reason or "not clustered in the file")
    if book.spec.axis not in (None, weight.channel_axes):
        return _stacking.Skipped("clustered along another axis in the file")
    if not _stacking.can_hold(weight, book.spec):
        return _stacking.Skipped("constrained, and scaled in the file")
    with reporting_damage(path, ValueError):
        return _stacking.settings_for(book.spec, **stored.entry.get("training", {}))


def _assign_codebooks(pairs: _filling.Pairs, path: str) -> None:
    """Sets the centroids and indices of weights whose latent values are already filled."""
    for stored, weight in pairs:
        if clustered := _stacking.clustering_in(weight.transform):
            book = _stacking.adapted_to(weight, stored.load(), path)
            assert isinstance(book, Codebook)
            clustered.assign(_codebooks.unpacked(book))


def _compression_record(file: PackedReader, pairs: _filling.Pairs) -> dict[str, Any] | None:
    """What `compress` chose and measured, by the model's own keys."""
    notes = {
        weight.key: {name: stored.entry[name] for name in _NOTES if name in stored.entry}
        for stored, weight in pairs
        if "plan" in stored.entry
    }
    return None if file.compression is None else {"summary": file.compression, "weights": notes}
