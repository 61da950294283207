"""Spends bytes on the weights where they lower the loss the most."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Mapping

from weightbook.compression._plan import Choice


@dataclasses.dataclass(frozen=True)
class Option:
    """A way to store a weight, with its bytes in the packed file and its estimated loss."""

    choice: Choice | None
    bytes: int
    loss: float


Menus = Mapping[str, list[Option]]
Selection = dict[str, Option]


def size(selection: Selection) -> int:
    return sum(option.bytes for option in selection.values())


def loss(selection: Selection) -> float:
    return sum(option.loss for option in selection.values())


class Frontier:
    """Selections from the smallest to the most exact, each with the least loss for its size."""

    def __init__(self, menus: Menus) -> None:
        self._menus = menus
        hulls = {key: _hull(options) for key, options in menus.items()}
        self._first = {key: hull[0] for key, hull in hulls.items()}
        steps = (
            [(_slope(old, new), key, old, new) for old, new in itertools.pairwise(hull)]
            for key, hull in hulls.items()
        )
        self._steps = [step[1:] for step in heapq.merge(*steps, key=lambda step: step[0])]
        self.sizes, self.losses = [size(self._first)], [loss(self._first)]
        for _, old, new in self._steps:
            self.sizes.append(self.sizes[-1] + new.bytes - old.bytes)
            self.losses.append(max(0.0, self.losses[-1] + new.loss - old.loss))

    def at(self, position: int) -> Selection:
        return self._first | {key: new for key, _, new in self._steps[:position]}

    def within(self, budget: int) -> Selection:
        """The best selection of at most `budget` bytes, which must allow the smallest."""
        selection = self.at(sum(size <= budget for size in self.sizes) - 1)
        # The next step on the frontier is too large, but smaller ones may still fit.
        while True:
            spare = budget - size(selection)
            upgrades = [
                (_slope(old, new), key, new)
                for key, old in selection.items()
                for new in self._menus[key]
                if new.loss < old.loss and 0 < new.bytes - old.bytes <= spare
            ]
            if not upgrades:
                return selection
            _, key, selection[key] = min(upgrades, key=lambda upgrade: upgrade[0])


def at_fair_price(menus: Menus, values: int) -> Selection:
    """Takes larger codebooks only where they gain more than the same bytes would as indices.

    One more bit for each of the model's `values` would take away about three quarters of the loss.
    """
    selection = {key: min(options, key=lambda o: o.bytes) for key, options in menus.items()}
    for _ in range(3):
        price = loss(selection) * math.log(4) * 8 / max(values, 1)
        for key, options in menus.items():
            selection[key] = min(options, key=lambda o: (o.loss + price * o.bytes, o.bytes))
    return selection


def _hull(options: list[Option]) -> list[Option]:
    """The lower convex hull, from the smallest option to the most exact."""
    hull: list[Option] = []
    for option in sorted(options, key=lambda option: (option.bytes, option.loss)):
        if hull and option.loss >= hull[-1].loss:
            continue
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], option):
            hull.pop()
        hull.append(option)
    return hull


def _slope(old: Option, new: Option) -> float:
    return (new.loss - old.loss) / (new.bytes - old.bytes)
