"""The settings of one quantized weight, and their form in a saved config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from weightbook import _stacking
from weightbook._base import arguments
from weightbook._codebooks import GRID_BITS


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to quantize a weight.

    Attributes:
        bits: The width of its integers. It is None if a `QuantizeConfig` rounds the weight, or if
            `compress` has given it scales already.
        per_channel: Whether each channel has its own scale.
        norm: Without that, the key of the BatchNormalization to fold in before finding the scale.
        kept: The zeros and clusters that it had before, and is to keep.
    """

    bits: int | None
    per_channel: bool = True
    norm: str | None = None
    kept: _stacking.Settings | _stacking.ZerosOnly | None = None

    def to_config(self) -> dict[str, Any]:
        return vars(self) | {"kept": self.kept and self.kept.to_config()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Settings":
        bits, kept = config["bits"], config["kept"]
        return cls(
            bits and parse_bits("bits", bits),
            arguments.flag("per_channel", config["per_channel"]),
            config["norm"],
            kept and _stacking.settings_from_config(kept),
        )


def parse_bits(name: str, value: Any) -> int:
    if value not in GRID_BITS:
        raise ValueError(
            f"{name} must be 8, 4 or 2, which runtimes have kernels for; got {value!r}."
        )
    return int(value)
