"""The curvatures of all of a model's weights. A large model is calibrated in groups of layers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from weightbook._base import terminal
from weightbook._model import Weight
from weightbook.compression._measure import calibration
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._measure.gradients import matrix_shape
from weightbook.compression._measure.outer_products import MAX_BLOCK_SIZE
from weightbook.compression._objective import Objective
from weightbook.compression._running import Runner
from weightbook.compression._work_folder import WorkFolder

# A group's statistics take up to this many bytes, or one for each of the model's values if that is
# more. Each group costs a pass over the data.
_GROUP_BYTES = 700_000_000


class Curvatures:
    """They wait in memory or, with a `folder`, on disk.

    Attributes:
        multiplications: About how many each weight takes for one batch.
    """

    def __init__(self, folder: WorkFolder | None) -> None:
        self._folder, self._held = folder, dict[str, Curvature]()
        self.multiplications: dict[str, float] = {}

    def assume(self, weights: list[Weight]) -> None:
        """For a model without calibration data."""
        self._held = {w.key: calibration.uniform_curvature(w, 1 / len(weights)) for w in weights}

    def measure(
        self,
        runner: Runner,
        weights: list[Weight],
        objective: Objective,
        show: terminal.Show,
        forecast: Callable[[float, int, float], None],
    ) -> None:
        """`forecast` is as for `calibrate`, and is told of the whole model."""
        folder, size = self._folder, sum(weight.size for weight in weights)
        groups = list(_groups(weights, max(_GROUP_BYTES, size))) if folder else [weights]
        left = [g for g in groups if not (folder and all(_key(w) in folder for w in g))]

        def for_all(seconds: float, batches: int, multiplications: float) -> None:
            batches += (len(left) - 1) * len(runner.calibrated)
            forecast(seconds, batches, multiplications * size / sum(w.size for w in left[0]))

        for group in left:
            if len(groups) > 1:
                number = f"{groups.index(group) + 1}/{len(groups)}"
                terminal.announcer(show, is_slow=True)(f"Tracing group of layers {number}")
            self._held, self.multiplications = calibration.calibrate(
                runner, group, objective, show, for_all if group is left[0] else None
            )
            if folder:
                for weight in group:
                    folder["multiplications", weight.key] = {
                        "count": self.multiplications[weight.key]
                    }
                    folder[_key(weight)] = _as_arrays(self._held.pop(weight.key))
        if folder:
            counts = {w.key: float(folder["multiplications", w.key]["count"]) for w in weights}
            self.multiplications = counts

    def take(self, weight: Weight) -> Curvature:
        """A Hessian is large, so one that is in memory can be taken only once."""
        if weight.key in self._held or not self._folder:
            return self._held.pop(weight.key)
        arrays = self._folder[_key(weight)]
        blocks = [arrays.pop(name) for name in list(arrays) if name.startswith("block")]
        fields: dict[str, Any] = {
            name: each if each.ndim else each.item() for name, each in arrays.items()
        }
        return Curvature(blocks=blocks, **fields)


def _key(weight: Weight) -> tuple[str, str]:
    return "curvature", weight.key


def _as_arrays(curvature: Curvature) -> dict[str, np.ndarray]:
    fields = {each.name: getattr(curvature, each.name) for each in dataclasses.fields(curvature)}
    blocks = {f"block_{i}": block for i, block in enumerate(fields.pop("blocks"))}
    return {name: value for name, value in fields.items() if value is not None} | blocks


def _groups(weights: list[Weight], limit: int) -> Iterator[list[Weight]]:
    """Runs of weights, which are as few as `limit` allows, and about equal."""
    sizes = []
    for channels, columns in map(matrix_shape, weights):
        covariance = channels**2 if channels <= MAX_BLOCK_SIZE else 0
        sizes.append(4 * (columns * min(columns, MAX_BLOCK_SIZE) + covariance))
    count = -(-sum(sizes) // limit)
    numbers = (np.cumsum(sizes) - sizes) * count // sum(sizes)
    for number in np.unique(numbers):
        yield [weight for weight, own in zip(weights, numbers, strict=True) if own == number]
