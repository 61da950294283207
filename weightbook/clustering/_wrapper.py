"""`ClusterWeights`, the layer that runs another with clustered weights."""

import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from weightbook import _model, _stacking, _transforms, _wrappers
from weightbook._base import arguments
from weightbook._stacking import CentroidInitialization, GradientAggregation, Settings


@dataclasses.dataclass
class Options(_stacking.Options):
    """`record` is what `compress` chose and measured, as JSON values."""

    read_settings = _stacking.settings_from_config
    rule_to_json, rule_from_json = _stacking.to_json, _stacking.parse

    record: dict[str, Any] | None = None

    def classify(self, weight: _model.Weight) -> tuple[_model.Tier, str]:
        return _stacking.classify(weight)

    def settings(self, weight: _model.Weight, changes: dict[str, Any]) -> Settings:
        """A pruned weight gets `preserve_sparsity`, unless a rule says otherwise."""
        settings = Settings.of(**self.defaults.options() | changes)
        is_settled = settings.preserve_sparsity or "preserve_sparsity" in changes
        if is_settled or not _transforms.is_pruned(weight):
            return settings
        if settings.scheme.clusters < 3:
            raise ValueError(
                f"{weight.key} is pruned, and would lose its zeros with 2 clusters. Give it 3 or "
                f"more, or pass overrides={{{weight.key!r}: {{'preserve_sparsity': False}}}}."
            )
        return dataclasses.replace(settings, preserve_sparsity=True)


@keras.saving.register_keras_serializable("weightbook")
class ClusterWeights(_stacking.SelectingWrapper):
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

    _stage, _options_type = _transforms.Stage.CLUSTERED, Options
    _format_name, _format_version = "clustering", 5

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
        settings = Settings.of(
            number_of_clusters,
            cluster_centroids_init,
            preserve_sparsity,
            cluster_per_channel,
            cluster_gradient_aggregation,
            min_size,
        )
        self._wrap(
            layer, Options(settings, _model.parse_overrides(overrides, _stacking.parse)), name
        )
        _wrappers.set_input_shape(self, input_shape)

    def _stacks(self, sources: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
        return _stacking.stacks(sources, chosen, _wrappers.options_of(self).start)

    def _options_config(self) -> dict[str, Any]:
        return super()._options_config() | {"record": json.dumps(compression_record(self))}

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Options:
        options = super()._read_options(config, custom_objects)
        return dataclasses.replace(options, record=json.loads(config.get("record", "null")))


def compression_record(layer: keras.Layer) -> dict[str, Any] | None:
    """What `compress` chose and measured, as JSON values, if it made `layer`."""
    return _wrappers.options_of(layer).record if isinstance(layer, ClusterWeights) else None


def set_compression_record(wrapper: ClusterWeights, record: dict[str, Any] | None) -> None:
    _wrappers.options_of(wrapper).record = record
