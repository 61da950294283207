"""The settings of one weight, and their validation."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any

from weightbook._base.arguments import flag, integer, member, reject_unknown
from weightbook._codebooks import MAX_CLUSTERS


class CentroidInitialization(str, enum.Enum):
    """Where the centroids start."""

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
    """How a centroid's gradient is made from those of its members."""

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
        if self.preserve_sparsity and self.number_of_clusters < 3:
            raise ValueError(
                "With preserve_sparsity one cluster holds the zeros, so number_of_clusters must "
                f"be at least 3; got {self.number_of_clusters}."
            )

    def to_config(self) -> dict[str, Any]:
        return to_config(dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class GroupedSettings(Settings):
    """The shape of a `Grouping`, which only `compress` chooses."""

    group_bits: tuple[int, ...] = ()
    column_factors: bool = False

    @classmethod
    def of(cls, group_bits: Iterable[int], column_factors: bool) -> "GroupedSettings":
        bits = tuple(integer("group_bits", b, 1, 8) for b in group_bits)
        columns = flag("column_factors", column_factors)
        return cls(
            2 ** max(bits), cluster_per_channel=True, group_bits=bits, column_factors=columns
        )

    def to_config(self) -> dict[str, Any]:
        return {"group_bits": list(self.group_bits), "column_factors": self.column_factors}


def from_config(config: Mapping[str, Any]) -> Settings:
    return GroupedSettings.of(**config) if "group_bits" in config else Settings(**parse(config))


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some fields of `Settings`, and gives each its exact type."""
    reject_unknown(options, _PARSERS)
    return {name: _PARSERS[name](name, value) for name, value in options.items()}


def to_config(options: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed options, as JSON values that `parse` accepts."""
    return {name: v.name if isinstance(v, enum.Enum) else v for name, v in options.items()}


_PARSERS = {
    "number_of_clusters": lambda name, value: integer(name, value, 2, MAX_CLUSTERS),
    "cluster_centroids_init": lambda name, value: member(CentroidInitialization, name, value),
    "preserve_sparsity": flag,
    "cluster_per_channel": flag,
    "cluster_gradient_aggregation": lambda name, value: member(GradientAggregation, name, value),
    "min_size": lambda name, value: integer(name, value, 0),
}
