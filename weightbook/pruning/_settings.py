"""The settings of one pruned weight, their checks, and their form in a saved config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from weightbook import _stacking
from weightbook._base import arguments
from weightbook.pruning import _schedules
from weightbook.pruning._schedules import PruningSchedule


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to prune a weight. `prune_low_magnitude` describes the fields, and `parse` checks them.

    Attributes:
        clusters: For a weight that was clustered before, the settings that keep it so.
    """

    pruning_schedule: PruningSchedule
    block_size: tuple[int, int]
    block_pooling_type: str
    sparsity_m_by_n: tuple[int, int] | None
    min_size: int
    clusters: _stacking.Settings | None = None

    def __post_init__(self) -> None:
        if self.sparsity_m_by_n and self.block_size != (1, 1):
            raise ValueError("Give block_size or sparsity_m_by_n, and not both.")

    def to_config(self) -> dict[str, Any]:
        clusters = self.clusters and self.clusters.to_config()
        return to_json(vars(self)) | {"clusters": clusters}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Settings":
        fields = dict(config)
        clusters = fields.pop("clusters")
        return cls(
            **from_json(fields), clusters=clusters and _stacking.settings_from_config(clusters)
        )


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks some fields of `Settings`, and gives each its exact type."""
    arguments.reject_unknown(options, _PARSERS)
    return {name: _PARSERS[name](name, value) for name, value in options.items()}


def to_json(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _schedules.to_config(value) if name == "pruning_schedule" else value
        for name, value in options.items()
    }


def from_json(config: Mapping[str, Any]) -> dict[str, Any]:
    options = {
        name: _schedules.from_config(value) if name == "pruning_schedule" else value
        for name, value in config.items()
    }
    return parse(options)


def _schedule(name: str, value: Any) -> PruningSchedule:
    if not isinstance(value, PruningSchedule):
        raise ValueError(
            f"{name} must be a PruningSchedule, such as ConstantSparsity(0.5, 0); got {value!r}."
        )
    return value


_PARSERS = {
    "pruning_schedule": _schedule,
    "block_size": arguments.pair,
    "block_pooling_type": lambda name, value: arguments.one_of(name, value, ("AVG", "MAX")),
    "sparsity_m_by_n": lambda name, value: None if value is None else arguments.m_by_n(name, value),
    "min_size": lambda name, value: arguments.integer(name, value, 0),
}
