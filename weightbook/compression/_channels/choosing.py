"""Chooses the channels to remove, and refits the kernels that read them.

Within a group, this is the structured Optimal Brain Surgeon of ZipLM (Kurtic et al., 2023): the
next channels to go are those that the others can best make up for. The groups then compete by their
loss for the time that they save.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightbook._model import Weight
from weightbook.compression._channels.groups import Channels, Costs, Group
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve import matrix

# A group's channels are judged again about so many times as they go. Two that do the same both
# look useless until one has gone.
_ROUNDS = 48
# A group is measured without at least this share of its channels.
_LEAST_TRIAL = 0.25


class Ranking(NamedTuple):
    """A group's channels in the order in which they go, and the loss at each of its widths."""

    channels: np.ndarray
    losses: np.ndarray

    def without(self, group: Group, step: int) -> np.ndarray:
        """The channels that go, down to the group's width of this number."""
        return self.channels[: group.widths[0] - group.widths[step]]

    def corrected(self, step: int, measured: float) -> "Ranking":
        is_usable = self.losses[step] > 0 and 0 < measured < np.inf
        return (
            self._replace(losses=self.losses * measured / self.losses[step]) if is_usable else self
        )


def trial(group: Group, count: int) -> int:
    """The number of the width at which to measure a group that may lose `count` channels."""
    wanted = group.widths[0] - max(count, _LEAST_TRIAL * group.widths[0])
    return 1 + int(np.abs(np.subtract(group.widths[1:], wanted)).argmin())


def rank(channels: Channels, group: Group, curvatures: Mapping[Weight, Curvature]) -> Ranking:
    numbers = np.full(channels.count, -1)
    numbers[group.channels] = np.arange(count := len(group.channels))
    blocks = []
    for weight in channels.readers:
        if (owners := numbers[channels.of_columns(weight)].max(0)).max() >= 0:
            values = matrix.read(weight) * np.sqrt(curvatures[weight].importance, dtype=np.float32)
            blocks += [
                _Block(values[own], h, owners[own]) for own, h in _blocks(curvatures[weight])
            ]
    order: list[int] = []
    losses, step = [0.0], max(1, count // _ROUNDS)
    for width in group.widths[1:]:
        losses.append(losses[-1])
        while spare := count - len(order) - width:
            scores = sum((block.losses(count) for block in blocks), np.zeros(count))
            scores[order] = np.inf
            going = np.argsort(scores, kind="stable")[: min(step, spare)]
            losses[-1] += sum(block.remove(going) for block in blocks)
            order += going.tolist()
    return Ranking(group.channels[order], np.array(losses))


def choose(
    costs: Costs, rankings: Mapping[Group, Ranking], flops: float
) -> dict[Group, np.ndarray]:
    """The channels to remove from each group, so that at most `flops` are left."""
    groups, steps = list(rankings), np.zeros(len(rankings), int)

    def widths() -> np.ndarray:
        return np.array([group.widths[step] for group, step in zip(groups, steps, strict=True)])

    def loss_of_a_channel(i: int) -> float:
        """The least over any number of further steps."""
        losses, own = rankings[groups[i]].losses[steps[i] :], groups[i].widths[steps[i] :]
        return np.min((losses[1:] - losses[0]) / np.subtract(own[0], own[1:]), initial=np.inf)

    losses = np.array(list(map(loss_of_a_channel, range(len(groups)))))
    while costs.flops(widths()) > flops:
        best = int(np.argmin(losses / (costs.time_of_a_channel(widths()) + 1e-9)))
        steps[best] += 1
        losses[best] = loss_of_a_channel(best)

    def gain_of_a_step_back(i: int) -> float:
        if not steps[i]:
            return 0
        (wider := widths())[i] = groups[i].widths[steps[i] - 1]
        before, after = rankings[groups[i]].losses[steps[i] - 1 : steps[i] + 1]
        return (after - before) * (costs.flops(wider) <= flops)

    # The last step may have gone further than it had to.
    while max(gains := list(map(gain_of_a_step_back, range(len(groups)))), default=0) > 0:
        steps[np.argmax(gains)] -= 1
    return {g: rankings[g].without(g, step) for g, step in zip(groups, steps, strict=True)}


def refitted(weight: Weight, is_kept: np.ndarray, curvature: Curvature | None) -> np.ndarray:
    """With zeros in the columns that are not kept, for which the others make up if they can."""
    old = matrix.read(weight)
    new = old * is_kept[:, None]
    for own, hessian in _blocks(curvature) if curvature else ():
        kept = is_kept[own]
        if kept.any() and not kept.all():
            lost = hessian[np.ix_(kept, ~kept)].astype(np.float64) @ old[own][~kept]
            new[own][kept] += np.linalg.solve(hessian[np.ix_(kept, kept)].astype(np.float64), lost)
    return matrix.in_shape(new, weight.shape, weight).astype(weight.variable.dtype)


def _blocks(curvature: Curvature) -> Iterator[tuple[slice, np.ndarray]]:
    """The columns of each diagonal block of the Hessian, and that block as a matrix."""
    start = 0
    for block in curvature.blocks:
        parts = (
            [block]
            if block.ndim > 1
            else map(np.diag, np.array_split(block, len(block) // 256 + 1))
        )
        for part in parts:
            yield slice(start, start := start + len(part)), part


class _Block:
    """Some columns of a kernel, as they are refitted. `owners` has each one's channel, or -1."""

    def __init__(self, values: np.ndarray, hessian: np.ndarray, owners: np.ndarray) -> None:
        # Scaling each column to a unit cost keeps the inverse within float32's precision.
        roots, is_own = np.sqrt(np.diag(hessian), dtype=np.float64), owners >= 0
        inverse = np.linalg.inv(hessian / roots / roots[:, None])
        self._inverse = inverse[np.ix_(is_own, is_own)].astype(np.float32)
        self._values = (values * roots[:, None])[is_own].astype(np.float32)
        self._owners = owners[is_own]

    def losses(self, count: int) -> np.ndarray:
        """Of removing each channel alone."""
        found, sizes = np.zeros(count), np.bincount(self._owners, minlength=count)
        order = np.argsort(self._owners, kind="stable")
        for size in np.unique(sizes[sizes > 0]):
            columns = order[sizes[self._owners[order]] == size].reshape(-1, size)
            values, inverse = (
                self._values[columns],
                self._inverse[columns[..., None], columns[:, None]],
            )
            products = values @ values.swapaxes(1, 2)
            found[sizes == size] = np.trace(np.linalg.solve(inverse, products), axis1=1, axis2=2)
        return found

    def remove(self, channels: np.ndarray) -> float:
        """Gives the loss."""
        goes = np.isin(self._owners, channels)
        rows, values = self._inverse[goes], self._values[goes]
        inverse = np.linalg.inv(rows[:, goes].astype(np.float64)).astype(np.float32)
        factors = rows[:, ~goes].T @ inverse
        self._values = self._values[~goes] - factors @ values
        self._inverse = self._inverse[~goes][:, ~goes] - factors @ rows[:, ~goes]
        self._owners = self._owners[~goes]
        return max(float(np.vdot(values, inverse @ values)), 0.0)
