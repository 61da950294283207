"""What each choice costs in the packed file, with the record that `compress` leaves there."""

from typing import Any

import keras
import numpy as np

from weightbook import _model, export
from weightbook._codebooks import Codebook
from weightbook._model import Weight
from weightbook.clustering import GroupedSettings, Settings
from weightbook.compression._plan import Choice
from weightbook.compression._scope import Scope
from weightbook.export import LONGEST_NUMBER

CURVE_POINTS = 15


class Sizes:
    """Upper bounds, which need no calibration.

    Attributes:
        fixed: The part of the file that no choice changes.
    """

    def __init__(self, model: keras.Model, scope: Scope, kind: str | None) -> None:
        self._scope, self._bound = scope, export.SizeBound(model)
        point = [self._bound.largest, LONGEST_NUMBER]
        self.fixed = self._bound.fixed + self._bound.summary(
            summary(kind, [point] * CURVE_POINTS, self._bound.largest, LONGEST_NUMBER)
        )
        self.fixed += sum(self._bound.unclustered(weight, {}) for weight in scope.others)
        self._statistics = {
            w.key: export.statistics(_model.values_of(w.variable), None, has_latent=False)
            for w in scope.candidates
        }

    def of_floats(self, weight: Weight) -> int:
        return self._bound.unclustered(weight, notes(None, LONGEST_NUMBER))

    def of(self, weight: Weight, choice: Choice, like: Codebook) -> int:
        fields = notes(choice, LONGEST_NUMBER) | self._statistics[weight.key]
        fields["error"] = LONGEST_NUMBER
        return self._bound.clustered(weight, like, settings(like), fields)

    def smallest(self) -> int | None:
        """The least for the whole file, unless that is for a granularity that the user chose."""
        total = self.fixed
        for weight in self._scope.candidates:
            choices = [Choice(1, "tensor"), None]
            if weight.key in self._scope.wanted:
                choices = self._scope.choices(weight)[:1]
            if choices[0] and choices[0].granularity != "tensor":
                return None
            total += min(self._of_one_codebook(weight, choice) for choice in choices)
        return total

    def _of_one_codebook(self, weight: Weight, choice: Choice | None) -> int:
        if choice is None:
            return self.of_floats(weight)
        centroids = np.zeros(2 ** int(choice.bits), weight.variable.dtype)
        indices = np.broadcast_to(np.uint8(0), weight.variable.shape)
        return self.of(weight, choice, Codebook(centroids, indices))


def settings(codebook: Codebook) -> Settings:
    if (grouping := codebook.grouping) is not None:
        return GroupedSettings.of(grouping.bits, grouping.columns is not None)
    return Settings(codebook.centroids.shape[-1], cluster_per_channel=codebook.axis is not None)


def notes(choice: Choice | None, sensitivity: float) -> dict[str, Any]:
    """The record of one weight, apart from its statistics."""
    return {"plan": choice and [choice.bits, choice.granularity], "sensitivity": sensitivity}


def summary(kind: str | None, curve: list[Any], size: int, error: float) -> dict[str, Any]:
    """The record of the whole model."""
    return {"outputs": kind, "curve": curve, "size": size, "error": error}
