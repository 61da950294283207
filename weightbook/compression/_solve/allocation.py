"""Picks one candidate for each weight, so that bytes go where they lower the loss the most."""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Mapping

from weightbook.compression._plan import Choice

# In `allocate_at_fixed_bits` the price of a byte and the allocation depend on each other. The loss
# changes little between candidates of equal bits, so a few rounds are enough.
_PRICING_ROUNDS = 3
# A weight with 10% of the model's multiplications gets blocks if they lower the model's loss by
# this factor times 10%.
_PRICE_OF_TIME = 0.5
# With more than this share of its multiplications in blocks, a file can be slower than floats.
_MOST_IN_BLOCKS = 0.15
# The loss of a small weight is the least certain, and to be safe with it costs little. So for a
# weight with at most this share of the bytes, or this many, an upgrade has a lower price.
_SMALL_SHARE, _SMALL_BYTES = 0.02, 64_000
_SMALL_PRICE, _LARGE_PRICE = 0.25, 2


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A way to store a weight, with its bytes in the packed file and its estimated loss.

    A `choice` of None keeps the weight's floats.
    """

    choice: Choice | None
    bytes: int
    loss: float


# Both are by the weight's key.
Candidates = Mapping[str, list[Candidate]]
Allocation = dict[str, Candidate]


def total_bytes(allocation: Allocation) -> int:
    return sum(candidate.bytes for candidate in allocation.values())


def total_loss(allocation: Allocation) -> float:
    return sum(candidate.loss for candidate in allocation.values())


class Frontier:
    """Allocations from the smallest to the most exact, each with the least loss for its size.

    Each differs from the one before it by an upgrade of one weight: the upgrade that lowers the
    loss the most for each byte that it adds.

    Attributes:
        sizes: The bytes at each position.
        losses: The estimated loss at each position.
    """

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        hulls = {key: _convex_hull(each) for key, each in candidates.items()}
        self._smallest = {key: hull[0] for key, hull in hulls.items()}
        upgrades = (
            [(key, *pair) for pair in itertools.pairwise(hull)] for key, hull in hulls.items()
        )
        self._upgrades = list(heapq.merge(*upgrades, key=lambda upgrade: _slope(*upgrade[1:])))
        self.sizes, self.losses = [total_bytes(self._smallest)], [total_loss(self._smallest)]
        for _, old, new in self._upgrades:
            self.sizes.append(self.sizes[-1] + new.bytes - old.bytes)
            self.losses.append(max(0.0, self.losses[-1] + new.loss - old.loss))

    def at(self, position: int) -> Allocation:
        return self._smallest | {key: new for key, _, new in self._upgrades[:position]}

    def within(self, budget: int) -> Allocation:
        """The best allocation of at most `budget` bytes, which must allow the smallest."""
        allocation = self.at(sum(size <= budget for size in self.sizes) - 1)
        # The next upgrade on the frontier is too large, but smaller ones may still fit.
        while True:
            spare = budget - total_bytes(allocation)
            upgrades = [
                (key, old, new)
                for key, old in allocation.items()
                for new in self._candidates[key]
                if new.loss < old.loss and 0 < new.bytes - old.bytes <= spare
            ]
            if not upgrades:
                return allocation
            key, _, new = min(upgrades, key=lambda upgrade: _slope(*upgrade[1:]))
            allocation[key] = new


def allocate_at_fixed_bits(
    candidates: Candidates, value_count: int, factors: Mapping[str, float] | None = None
) -> Allocation:
    """Chooses among granularities when the bits are given and there is no budget.

    More codebooks always lower the loss, so a byte needs a price: what it would gain if it were
    spent on wider indices. One more bit for each of the model's values takes `value_count / 8`
    bytes, and divides the loss by about four. `factors` change the price for each weight.
    """
    allocation = {key: min(each, key=lambda c: c.bytes) for key, each in candidates.items()}
    for _ in range(_PRICING_ROUNDS):
        price = total_loss(allocation) * math.log(4) * 8 / max(value_count, 1)
        for key, each in candidates.items():
            own = price * (factors[key] if factors else 1)
            allocation[key] = min(each, key=lambda c: (c.loss + own * c.bytes, c.bytes))
    return allocation


def allocate_with_upgrades(candidates: Candidates, value_count: int, budget: int) -> Allocation:
    """For `bits`, where a weight may also get more of them, within a `budget` for all."""
    least = {key: min(c.bytes for c in each) for key, each in candidates.items()}
    small = max(_SMALL_SHARE * sum(least.values()), _SMALL_BYTES)
    factors = {key: _SMALL_PRICE if size <= small else _LARGE_PRICE for key, size in least.items()}
    most = allocate_at_fixed_bits(candidates, value_count, factors)
    worth = {k: [c for c in each if c.bytes <= most[k].bytes] for k, each in candidates.items()}
    return Frontier(worth).within(max(budget, sum(least.values())))


def without_slow_blocks(
    candidates: Candidates, multiplications: Mapping[str, float], value_count: int
) -> dict[str, list[Candidate]]:
    """Drops the `"block"` granularity where it gains too little accuracy for the time it takes.

    A matrix product can take more than twice as long with a scale for each block as with one for
    each channel. A weight that the user has set to `"block"` has no other candidate, and keeps it.
    """
    by_channel, in_blocks = Choice(4, "channel"), Choice(4, "block")
    losses = {key: {c.choice: c.loss for c in each} for key, each in candidates.items()}
    # One small weight can have most of the loss at 4 bits, but it will not stay so narrow.
    usual = {
        key: [c for c in each if c.choice in (by_channel, Choice(8, "channel"))] or each
        for key, each in candidates.items()
    }
    model_loss = total_loss(allocate_at_fixed_bits(usual, value_count))
    price = _PRICE_OF_TIME * model_loss / max(sum(multiplications.values()), 1)
    gains = {
        key: (losses[key][by_channel] - losses[key][in_blocks]) / count
        for key, count in multiplications.items()
        if count and {by_channel, in_blocks} <= losses[key].keys()
    }
    kept, room = dict(candidates), _MOST_IN_BLOCKS * sum(multiplications.values())
    for key in sorted(gains, key=lambda key: -gains[key]):
        if gains[key] >= price and multiplications[key] <= room:
            room -= multiplications[key]
        else:
            kept[key] = [c for c in candidates[key] if c.choice != in_blocks]
    return kept


def without_larger_than(floats: Allocation, candidates: Candidates) -> dict[str, list[Candidate]]:
    """Puts a weight's `floats` in the place of any candidates that take no fewer bytes.

    In a model so small that this is true of them all, they are all clustered as asked.
    """
    kept = dict(candidates)
    for key, plain in floats.items():
        smaller = [each for each in candidates[key] if each.bytes < plain.bytes]
        kept[key] = smaller if smaller == candidates[key] else [*smaller, plain]
    return kept if any(c.choice for key in floats for c in kept[key]) else dict(candidates)


def _convex_hull(candidates: list[Candidate]) -> list[Candidate]:
    """The lower convex hull of loss against bytes: each step gains less per byte than the last."""
    hull: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda c: (c.bytes, c.loss)):
        if hull and candidate.loss >= hull[-1].loss:
            continue
        while len(hull) > 1 and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], candidate):
            hull.pop()
        hull.append(candidate)
    return hull


def _slope(old: Candidate, new: Candidate) -> float:
    return (new.loss - old.loss) / (new.bytes - old.bytes)
