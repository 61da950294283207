"""`ClusterWeights`, the layer that runs another with clustered weights."""

import contextvars
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from weightbook import _model, _stacking
from weightbook._base import arguments
from weightbook._stacking import (
    CentroidInitialization,
    CodedSettings,
    GradientAggregation,
    GridSettings,
    GroupedSettings,
    Settings,
    SettingsByKey,
    Start,
    ZerosOnly,
)
from weightbook.clustering import _selection

# A model is saved as the oldest version that has its kinds of codebook, for older releases to read.
FORMAT_VERSION = 4
_VERSION_THAT_ADDED: dict[type, int] = {GridSettings: 2, CodedSettings: 3, ZerosOnly: 4}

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

    _stage = _model.Stage.CLUSTERED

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
        self._wrap(layer, Options(settings, _stacking.parse_overrides(overrides)), name)
        _model.set_input_shape(self, input_shape)

    def _create_transforms(self) -> list[Any]:
        options: Options = _model.options_of(self)
        by_key = options.by_key
        if by_key is None:
            by_key = _selection.choose_settings(self.layer, options.defaults, options.rules)
        chosen = {key: item for key, item in by_key.items() if not isinstance(item, str)}
        sources = self._sources(chosen)
        tops = _stacking.stacks(sources, chosen, options.start, progress.get()(list(chosen)))
        options.by_key = by_key
        return list(tops.values())

    def _options_for_copy(self) -> Options:
        options: Options = _model.options_of(self)
        return dataclasses.replace(options, start=Start.BLANK if self.built else options.start)

    def get_config(self) -> dict[str, Any]:
        options: Options = _model.options_of(self)
        config = {
            "format_version": max(map(_oldest_version, settings_by_key(self).values()), default=1),
            "name": self.name,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "settings": options.defaults.to_config(),
            "overrides": _model.rules_to_config(options.rules, _stacking.to_json),
            # Each weight's settings are saved, so that a change of defaults cannot change them.
            "plan": _model.plan_to_config(options.by_key),
        }
        return config if options.record is None else config | {"record": json.dumps(options.record)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ClusterWeights":
        _model.check_format(config, "clustering", FORMAT_VERSION)
        by_key = _model.plan_from_config(config["plan"], _stacking.settings_from_config)
        options = Options(
            _stacking.settings_from_config(config["settings"]),
            _model.rules_from_config(config["overrides"], _stacking.parse),
            by_key,
            Start.FITTED if by_key is None else Start.QUICK,
            json.loads(config.get("record", "null")),
        )
        layer = keras.saving.deserialize_keras_object(config["layer"], custom_objects)
        return _model.wrap(cls, layer, options, config["name"])


def settings_by_key(wrapper: _model.Wrapper) -> SettingsByKey:
    """By the keys within the wrapper's layer. It is empty until that is built."""
    return _model.options_of(wrapper).by_key or {}


def record_of(layer: keras.Layer) -> dict[str, Any] | None:
    """What `compress` chose and measured, as JSON values, if it made `layer`."""
    return _model.options_of(layer).record if isinstance(layer, ClusterWeights) else None


def set_record(wrapper: ClusterWeights, record: dict[str, Any] | None) -> None:
    _model.options_of(wrapper).record = record


def _oldest_version(settings: Settings | ZerosOnly | str) -> int:
    has_scales = isinstance(settings, GroupedSettings | GridSettings | CodedSettings)
    if isinstance(settings, Settings) and has_scales and settings.preserve_sparsity:
        return _VERSION_THAT_ADDED[ZerosOnly]
    return _VERSION_THAT_ADDED.get(type(settings), 1)
