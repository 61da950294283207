"""The settings of one clustered weight, their checks, and their form in a saved config."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from weightbook import _model
from weightbook._base import arguments
from weightbook._codebooks import MAX_CLUSTERS, Spec, coded_spec, index_bits


class CentroidInitialization(str, enum.Enum):
    """Where the centroids start. A member's name, in any case, does as well as the member.

    >>> linear = wb.clustering.CentroidInitialization.LINEAR
    >>> book = wb.clustering.codebooks(wb.cluster_weights(model, 4, linear))["hidden/kernel"]
    >>> bool(book.centroids[0] == model.get_layer("hidden").kernel.numpy().min())
    True
    """

    OPTIMAL = "CentroidInitialization.OPTIMAL"
    """At the least squared error: k-means, solved exactly up to 200,000 values."""
    LINEAR = "CentroidInitialization.LINEAR"
    """Evenly spaced from the smallest value to the largest."""
    RANDOM = "CentroidInitialization.RANDOM"
    """Drawn uniformly from that range."""
    DENSITY_BASED = "CentroidInitialization.DENSITY_BASED"
    """At evenly spaced quantiles, rounded to a grid of 30 points."""
    KMEANS_PLUS_PLUS = "CentroidInitialization.KMEANS_PLUS_PLUS"
    """At the seeds that k-means++ picks."""


class GradientAggregation(str, enum.Enum):
    """How a centroid's gradient is made from those of its members: their sum, or their mean.

    >>> centroids, weight = tf.Variable([0.0, 9.0]), tf.constant([1.0, 2.0, 8.0])
    >>> for how in wb.clustering.GradientAggregation:
    ...     algorithm = wb.clustering.ClusteringAlgorithm(centroids, how)
    ...     with tf.GradientTape() as tape:
    ...         values = algorithm.get_clustered_weight([0, 0, 1], weight)
    ...     print(how.name, tape.gradient(values, centroids).numpy())
    SUM [2. 1.]
    AVG [1. 1.]
    """

    SUM = "GradientAggregation.SUM"
    AVG = "GradientAggregation.AVG"


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to cluster a weight. It checks its fields, which `cluster_weights` describes."""

    number_of_clusters: int
    cluster_centroids_init: CentroidInitialization | str = CentroidInitialization.OPTIMAL
    preserve_sparsity: bool = False
    cluster_per_channel: bool = False
    cluster_gradient_aggregation: GradientAggregation | str = GradientAggregation.SUM
    min_size: int = 0

    def __post_init__(self) -> None:
        for name, value in parse({name: getattr(self, name) for name in _PARSERS}).items():
            object.__setattr__(self, name, value)
        # Only `compress` makes the subclasses, and it measures what so few centroids lose.
        if self.preserve_sparsity and self.number_of_clusters < 3 and type(self) is Settings:
            raise ValueError(
                "With preserve_sparsity one cluster holds the zeros, so number_of_clusters must "
                f"be at least 3; got {self.number_of_clusters}."
            )

    def spec(self, weight: _model.Weight) -> Spec:
        """How `weight` is stored with these settings."""
        axis = _model.channel_axes(weight) if self.cluster_per_channel else None
        variable = weight.variable
        return Spec(tuple(variable.shape), variable.dtype, self.number_of_clusters, axis)

    def to_config(self) -> dict[str, Any]:
        return to_json(dataclasses.asdict(self))

    def _zeros_config(self) -> dict[str, Any]:
        """For a subclass. Releases that lack this option can read a config that leaves it out."""
        return {"preserve_sparsity": True} if self.preserve_sparsity else {}


@dataclasses.dataclass(frozen=True)
class ZerosOnly:
    """The settings of a pruned weight that is not clustered, and only keeps its zeros."""

    def to_config(self) -> dict[str, Any]:
        return {"zeros_only": True}


@dataclasses.dataclass(frozen=True)
class GroupedSettings(Settings):
    """The settings of a weight whose channels share codebooks. Only `compress` chooses these."""

    group_bits: tuple[int, ...] = ()
    column_factors: bool = False

    @classmethod
    def of(cls, group_bits: Iterable[int], column_factors: bool) -> "GroupedSettings":
        bits = tuple(arguments.integer("group_bits", b, 1, 8) for b in group_bits)
        columns = arguments.flag("column_factors", column_factors)
        return cls(
            2 ** max(bits), cluster_per_channel=True, group_bits=bits, column_factors=columns
        )

    def spec(self, weight: _model.Weight) -> Spec:
        return dataclasses.replace(
            super().spec(weight), group_bits=self.group_bits, column_factors=self.column_factors
        )

    def to_config(self) -> dict[str, Any]:
        config = {"group_bits": list(self.group_bits), "column_factors": self.column_factors}
        return config | self._zeros_config()


@dataclasses.dataclass(frozen=True)
class GridSettings(Settings):
    """The settings of a weight on an integer grid. Only `compress` chooses these."""

    block_size: int = 0
    column_factors: bool = False

    @classmethod
    def of(cls, grid_bits: int, block_size: int, column_factors: bool) -> "GridSettings":
        return cls(
            2 ** arguments.integer("grid_bits", grid_bits, 2, 8),
            cluster_per_channel=True,
            block_size=arguments.integer("block_size", block_size, 0),
            column_factors=arguments.flag("column_factors", column_factors),
        )

    def spec(self, weight: _model.Weight) -> Spec:
        return dataclasses.replace(super().spec(weight), is_grid=True, **self._fields())

    def to_config(self) -> dict[str, Any]:
        return (
            {"grid_bits": index_bits(self.number_of_clusters)}
            | self._fields()
            | self._zeros_config()
        )

    def _fields(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "column_factors": self.column_factors}


@dataclasses.dataclass(frozen=True)
class CodedSettings(Settings):
    """The settings of an entropy-coded weight, which may take `max_bytes` unless that is 0."""

    max_bytes: int = 0

    @classmethod
    def of(cls, max_bytes: int = 0) -> "CodedSettings":
        limit = arguments.integer("max_bytes", max_bytes, 0)
        return cls(256, cluster_per_channel=True, max_bytes=limit)

    def spec(self, weight: _model.Weight) -> Spec:
        return coded_spec(tuple(weight.variable.shape), _model.channel_axes(weight))

    def to_config(self) -> dict[str, Any]:
        return {"max_bytes": self.max_bytes} | self._zeros_config()


# For each key, the weight's settings or the reason why it is left alone.
SettingsByKey = dict[str, Settings | ZerosOnly | str]


def settings_for(
    spec: Spec, max_bytes: int = 0, preserve_sparsity: bool = False, **others: Any
) -> Settings:
    """The settings that give `spec`. The other arguments only affect training."""
    settings: Settings
    if spec.is_coded:
        settings = CodedSettings.of(max_bytes)
    elif spec.is_grid:
        settings = GridSettings.of(spec.bits, spec.block_size, spec.column_factors)
    elif spec.group_bits:
        settings = GroupedSettings.of(spec.group_bits, spec.column_factors)
    else:
        clusters = max(spec.clusters, 3) if preserve_sparsity else spec.clusters
        settings = Settings(clusters, cluster_per_channel=spec.axis is not None, **parse(others))
    return dataclasses.replace(settings, preserve_sparsity=preserve_sparsity)


def parse_overrides(overrides: _model.Overrides | None) -> list[_model.Rule]:
    return _model.parse_overrides(overrides, lambda options: parse(_model.in_clusters(options)))


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some fields of `Settings`, and gives each its exact type."""
    arguments.reject_unknown(options, _PARSERS)
    return {name: _PARSERS[name](name, value) for name, value in options.items()}


def settings_from_config(config: Mapping[str, Any]) -> Any:
    """Undoes `to_config`, for any kind of settings."""
    if "zeros_only" in config:
        return ZerosOnly()
    fields = dict(config)
    zeros = fields.pop("preserve_sparsity", False)
    kinds: dict[str, Any]
    kinds = {"max_bytes": CodedSettings, "grid_bits": GridSettings, "group_bits": GroupedSettings}
    for name, kind in kinds.items():
        if name in fields:
            return dataclasses.replace(kind.of(**fields), preserve_sparsity=zeros)
    arguments.reject_unknown(config, _PARSERS)
    return Settings(**config)


def to_json(options: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed options, as JSON values that `parse` accepts."""
    return {name: v.name if isinstance(v, enum.Enum) else v for name, v in options.items()}


_PARSERS = {
    "number_of_clusters": lambda name, value: arguments.integer(name, value, 2, MAX_CLUSTERS),
    "cluster_centroids_init": lambda name, value: arguments.member(
        CentroidInitialization, name, value
    ),
    "preserve_sparsity": arguments.flag,
    "cluster_per_channel": arguments.flag,
    "cluster_gradient_aggregation": lambda name, value: arguments.member(
        GradientAggregation, name, value
    ),
    "min_size": lambda name, value: arguments.integer(name, value, 0),
}
