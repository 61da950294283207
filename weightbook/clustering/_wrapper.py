"""`ClusterWeights`, the layer that runs another with clustered weights."""

import contextvars
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._base import arguments
from weightbook._compat import keras_layers
from weightbook.clustering import _selection, _settings
from weightbook.clustering._settings import (
    CentroidInitialization,
    CodedSettings,
    GradientAggregation,
    GridSettings,
    Settings,
    SettingsByKey,
)
from weightbook.clustering._transform.custom import CustomClusteredWeight
from weightbook.clustering._transform.grid import GridWeight
from weightbook.clustering._transform.starting import FirstCodebooks, Start
from weightbook.clustering._transform.weight import ClusteredWeight
from weightbook.clustering._transform.zeros import KeptZeros

# A model is saved as the oldest version that has its kinds of codebook, for older releases to read.
FORMAT_VERSION = 3
_VERSION_THAT_ADDED: dict[type, int] = {GridSettings: 2, CodedSettings: 3}

# Iterates over the keys that are about to be clustered. A command sets one that shows progress.
progress: contextvars.ContextVar[Callable[[list[str]], Iterable[str]]]
progress = contextvars.ContextVar("progress", default=iter)


@dataclasses.dataclass
class Options:
    """What a wrapper is to do.

    Attributes:
        defaults: The settings of each weight that no rule changes.
        rules: The entries of `overrides`.
        by_key: What those come to for each weight. It is None until the layer is built, unless
            it was read from a file.
        start: How much work goes into the first centroids.
        record: What `compress` chose and measured, as JSON values.
    """

    defaults: Settings
    rules: list[_model.Rule]
    by_key: SettingsByKey | None = None
    start: Start = Start.FITTED
    record: dict[str, Any] | None = None


@keras.saving.register_keras_serializable("weightbook")
class ClusterWeights(_model.Wrapper):
    """Runs `layer` with each value of its kernels replaced by the nearest of a few centroids.

    >>> layer = wb.clustering.ClusterWeights(keras.layers.Dense(16), number_of_clusters=4)
    >>> len(np.unique(layer(np.eye(8))))  # These outputs are the 128 values of the kernel.
    4

    The wrapper takes over `layer` itself, whereas `cluster_weights` wraps a copy. It is called as
    `layer` is, and has its name. For each clustered weight it holds the centroids, which train,
    and the indices, which every replica computes and keeps for itself.

    Args:
        layer: Any layer, with all the layers inside it. It may be unbuilt.
        name: Another name for the wrapper.

    The other arguments are those of `cluster_weights`.
    """

    def __init__(
        self,
        layer: keras.Layer,
        number_of_clusters: int,
        cluster_centroids_init: CentroidInitialization | str = CentroidInitialization.OPTIMAL,
        preserve_sparsity: bool = False,
        cluster_per_channel: bool = False,
        cluster_gradient_aggregation: GradientAggregation | str = GradientAggregation.SUM,
        *,
        overrides: _model.Overrides | None = None,
        min_size: int = 0,
        name: str | None = None,
        input_shape: Sequence[int | None] | None = None,
        **unknown: Any,
    ) -> None:
        arguments.reject_unknown(unknown, inspect.signature(ClusterWeights).parameters)
        settings = Settings(
            number_of_clusters,
            cluster_centroids_init,
            preserve_sparsity,
            cluster_per_channel,
            cluster_gradient_aggregation,
            min_size,
        )
        self._wrap(layer, Options(settings, _settings.parse_overrides(overrides)), name)
        set_input_shape(self, input_shape)

    def _wrap(self, layer: keras.Layer, options: Options, name: str | None) -> None:
        _model.check_layer(layer, "layer")
        super()._wrap(layer, options, name)

    def _create_transforms(self) -> list[_model.Transform]:
        options: Options = _model.options_of(self)
        weights = {weight.key: weight for weight in _model.weights(self.layer)}
        by_key = options.by_key
        if by_key is None:
            by_key = _selection.choose_settings(self.layer, options.defaults, options.rules)
        chosen = {key: item for key, item in by_key.items() if isinstance(item, Settings)}
        if missing := [key for key in chosen if key not in weights]:
            raise ValueError(
                f"{self.layer.name} was saved with the clustered weight {missing[0]}, and has none "
                "now. Load it with the code that saved it, and give a subclass a build() method."
            )
        _model.check_weights(list(weights.values()), set(chosen))
        keys = progress.get()(list(chosen))
        first = FirstCodebooks([(weights[key], chosen[key]) for key in chosen], options.start)
        transforms = [_clustered(weights[key], chosen[key], first) for key in keys]
        options.by_key = by_key
        return transforms

    def _options_for_copy(self) -> Options:
        options: Options = _model.options_of(self)
        return dataclasses.replace(options, start=Start.BLANK if self.built else options.start)

    def get_config(self) -> dict[str, Any]:
        options: Options = _model.options_of(self)
        versions = [_VERSION_THAT_ADDED.get(type(s), 1) for s in settings_by_key(self).values()]
        config = {
            "format_version": max(versions, default=1),
            "name": self.name,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "settings": options.defaults.to_config(),
            "overrides": _settings.rules_to_config(options.rules),
            # Each weight's settings are saved, so that a change of defaults cannot change them.
            "plan": _settings.by_key_to_config(options.by_key),
        }
        return config if options.record is None else config | {"record": json.dumps(options.record)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ClusterWeights":
        if (version := config.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            remedy = "Upgrade weightbook." if version else "If tfmot saved it, strip it there."
            raise ValueError(
                f"{config.get('name')} was saved in clustering format {version}, and this "
                f"weightbook reads up to format {FORMAT_VERSION}. {remedy}"
            )
        by_key = _settings.by_key_from_config(config["plan"])
        options = Options(
            _settings.from_config(config["settings"]),
            _settings.rules_from_config(config["overrides"]),
            by_key,
            Start.FITTED if by_key is None else Start.QUICK,
            json.loads(config.get("record", "null")),
        )
        layer = keras.saving.deserialize_keras_object(config["layer"], custom_objects)
        return _model.wrap(cls, layer, options, config["name"])


def set_input_shape(wrapper: ClusterWeights, shape: Sequence[int | None] | None) -> None:
    """Builds a model for examples of this shape, and lets a Sequential model start with a layer."""
    if shape is None:
        return
    if not isinstance(shape, tuple | list | tf.TensorShape):
        raise ValueError(f"input_shape must be one example's shape, such as (8,); got {shape!r}.")
    keras_layers.set_input_shape(wrapper, tuple(shape))
    if isinstance(wrapper, keras.Model):
        wrapper.build((None, *shape))


def settings_by_key(wrapper: _model.Wrapper) -> SettingsByKey:
    """By the keys within the wrapper's layer. It is empty until that is built."""
    return _model.options_of(wrapper).by_key or {}


def record_of(layer: keras.Layer) -> dict[str, Any] | None:
    """What `compress` chose and measured, as JSON values, if it made `layer`."""
    return _model.options_of(layer).record if isinstance(layer, ClusterWeights) else None


def set_record(wrapper: ClusterWeights, record: dict[str, Any] | None) -> None:
    _model.options_of(wrapper).record = record


def _clustered(
    weight: _model.Weight, settings: Settings, first: FirstCodebooks
) -> _model.Transform:
    """The stack of transforms for one weight."""
    if not _selection.can_hold(weight, settings.spec(weight)):
        raise ValueError(f"{weight.key} was saved with scales, which it cannot have now.")
    latent = _model.Latent(weight)
    if isinstance(settings, GridSettings | CodedSettings):
        return GridWeight(latent, settings)
    if algorithm := _selection.custom_algorithm(weight):
        clustered: ClusteredWeight = CustomClusteredWeight(latent, settings, first, algorithm)
    else:
        clustered = ClusteredWeight(latent, settings, first)
    if settings.preserve_sparsity:
        clustered.source = KeptZeros(latent, clustered.indices)
    return clustered
