"""The settings of one clustered weight, their checks, and their form in a saved config."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from weightbook import _model
from weightbook._base import arguments
from weightbook._base.damage import reporting_damage
from weightbook._base.packing import MAX_CLUSTERS
from weightbook._codebooks import Scheme, Spec
from weightbook._packed_file import manifest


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
    """How a weight is stored, and how it trains. `cluster_weights` describes most of the fields.

    Attributes:
        scheme: The kind of codebook. Only `compress` chooses one that is not plain.
        max_bytes: What an entropy-coded weight may take in a packed file, unless this is 0.
    """

    scheme: Scheme
    cluster_centroids_init: CentroidInitialization = CentroidInitialization.OPTIMAL
    preserve_sparsity: bool = False
    cluster_per_channel: bool = False
    cluster_gradient_aggregation: GradientAggregation = GradientAggregation.SUM
    min_size: int = 0
    max_bytes: int = 0

    @classmethod
    def of(cls, number_of_clusters: int, *values: Any, **options: Any) -> "Settings":
        """Checks the arguments of `cluster_weights`, which are in the order of the fields."""
        given = dict(zip(_PARSERS, [number_of_clusters, *values], strict=False))
        fields = parse(given | options)
        settings = cls(Scheme(fields.pop("number_of_clusters")), **fields)
        if settings.preserve_sparsity and settings.scheme.clusters < 3:
            raise ValueError(
                "With preserve_sparsity one cluster holds the zeros, so number_of_clusters must "
                f"be at least 3; got {settings.scheme.clusters}."
            )
        return settings

    def options(self) -> dict[str, Any]:
        """Undoes `of`."""
        fields = vars(self) | {"number_of_clusters": self.scheme.clusters}
        return {name: fields[name] for name in _PARSERS}

    def spec(self, weight: _model.Weight) -> Spec:
        """How `weight` is stored with these settings."""
        axis = weight.channel_axes if self.cluster_per_channel else None
        return Spec.of(self.scheme, weight.variable.shape, weight.variable.dtype, axis)

    def to_config(self) -> dict[str, Any]:
        if self.scheme.is_plain:
            return to_json(self.options())
        others = {
            "column_factors": self.scheme.column_factors,
            "preserve_sparsity": self.preserve_sparsity,
            "max_bytes": self.max_bytes,
        }
        return manifest.scheme_fields(self.scheme) | {k: v for k, v in others.items() if v}


@dataclasses.dataclass(frozen=True)
class ZerosOnly:
    """The settings of a pruned weight that is not clustered, and only keeps its zeros."""

    def to_config(self) -> dict[str, Any]:
        return {"zeros_only": True}


@dataclasses.dataclass(frozen=True)
class Skipped:
    """Stands in for the settings of a weight that is left alone."""

    reason: str

    def to_config(self) -> str:
        return self.reason


def settings_for(
    spec: Spec, max_bytes: int = 0, preserve_sparsity: bool = False, **others: Any
) -> Settings:
    """The settings that give `spec`. The other arguments only affect training."""
    if not spec.is_plain:
        return _with_scales(spec.scheme, max_bytes, preserve_sparsity)
    clusters = max(spec.clusters, 3) if preserve_sparsity else spec.clusters
    options = {"preserve_sparsity": preserve_sparsity, "cluster_per_channel": spec.axis is not None}
    return Settings.of(clusters, **options, **others)


def _with_scales(scheme: Scheme, max_bytes: int, preserve_sparsity: bool) -> Settings:
    # Unlike `Settings.of`, this lets one of two centroids be zero: `compress` measures that loss.
    return Settings(
        scheme,
        preserve_sparsity=arguments.flag("preserve_sparsity", preserve_sparsity),
        cluster_per_channel=True,
        max_bytes=arguments.integer("max_bytes", max_bytes, 0) if scheme.is_coded else 0,
    )


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some arguments of `Settings.of`, and gives each its exact type."""
    options = _model.in_clusters(options)
    arguments.reject_unknown(options, _PARSERS)
    return {name: _PARSERS[name](name, value) for name, value in options.items()}


def settings_from_config(config: Mapping[str, Any]) -> Any:
    """Undoes `to_config`, for any kind of settings."""
    if "zeros_only" in config:
        return ZerosOnly()
    if "number_of_clusters" in config:
        return Settings.of(**config)
    with reporting_damage("The model's config"):
        fields = config if "encoding" in config else _in_newest_names(config)
        has_columns = arguments.flag("column_factors", config.get("column_factors", False))
        scheme = manifest.read_scheme("a weight", fields, has_columns)
    return _with_scales(scheme, config.get("max_bytes", 0), config.get("preserve_sparsity", False))


def _in_newest_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """A scheme as clustering's formats up to 4 have it, and those of the others up to 1."""
    if "max_bytes" in config:
        return {"encoding": "coded"}
    if "grid_bits" in config:
        return {"encoding": "grid", "bits": config["grid_bits"], "block": config["block_size"]}
    return {"encoding": "grouped", "bits": config["group_bits"]}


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
