"""What `prune_channels` did to each layer."""

import dataclasses
from typing import NamedTuple

from weightbook._base import terminal


class LayerWidth(NamedTuple):
    """A layer's filters, neurons or heads. `note` says why they had to stay, if so."""

    before: int
    after: int
    note: str


@dataclasses.dataclass(frozen=True)
class ChannelReport:
    """`flops` is the share of the multiplications that is left. `layers` are by their keys."""

    flops: float
    layers: dict[str, LayerWidth]

    def __str__(self) -> str:
        rows = [(key, str(a), str(b), note) for key, (a, b, note) in self.layers.items()]
        table = terminal.format_table(rows, ("layer", "before", "after", "whole, as"), right=[1, 2])
        return f"{table}\n{self.flops:.1%} of the multiplications are left."
