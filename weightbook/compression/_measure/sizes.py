"""How many bytes each choice takes in the file that `compress` aims at."""

from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _codebooks, _report
from weightbook._codebooks import Spec
from weightbook._model import Weight
from weightbook.compression import _record
from weightbook.compression._plan import MIN_CODED_BITS, Choice
from weightbook.compression._selection import Selection
from weightbook.export._generator.saving import Generation
from weightbook.export._packed.sizes import LONGEST_NUMBER, SizeBound
from weightbook.export._runtime.target import Target
from weightbook.export._runtime_files import runtime_bytes


class Sizes:
    """Upper bounds for the packed file, which need no calibration and hold after fine-tuning.

    A number that is not measured yet is counted at the longest that it can be in JSON.

    Attributes:
        fixed: The part of the file that no choice changes.
    """

    def __init__(self, model: keras.Model, selection: Selection, kind: str | None) -> None:
        self._selection, self._bound = selection, SizeBound(model)
        curve = [[self._bound.largest, LONGEST_NUMBER]] * _record.CURVE_POINTS
        summary = _record.for_model(kind, curve, self._bound.largest, LONGEST_NUMBER)
        self.fixed = self._bound.without_weights(summary | {"is_estimate": True})
        self.fixed += sum(self._bound.unclustered(weight, {}) for weight in selection.others)
        self._statistics = {
            w.key: _report.weight_statistics(w.values(), None, has_latent=False)
            for w in selection.eligible
        }

    def of_floats(self, weight: Weight) -> int:
        """The bytes of a weight that could have been clustered, and is not."""
        return self._bound.unclustered(weight, _record.for_weight(None, LONGEST_NUMBER))

    def of(self, weight: Weight, choice: Choice, spec: Spec) -> int:
        """The bytes of a clustered weight."""
        entry = _record.for_weight(choice, LONGEST_NUMBER) | self._statistics[weight.key]
        entry["error"] = LONGEST_NUMBER
        return self._bound.clustered(
            weight, spec, entry, self._selection.settings(weight, spec, choice)
        )

    def smallest(self) -> int | None:
        """The smallest whole file, in which a weight has one codebook or is entropy-coded.

        It is None if the user asked for another granularity, as groups depend on calibration.
        """
        total = self.fixed
        for weight in self._selection.eligible:
            is_coded = self._selection.is_coded(weight)
            choices = [Choice(MIN_CODED_BITS, "coded") if is_coded else Choice(1, "tensor"), None]
            if weight.key in self._selection.settled:
                # "tensor" comes first, if it is allowed.
                choices = self._selection.allowed_choices(weight)[:1]
            if choices[0] and choices[0].granularity not in ("tensor", "coded"):
                return None
            total += min(self._without_calibration(weight, choice) for choice in choices)
        return total

    def mean_bits(self, target_bytes: float) -> float:
        """About what a file of this size leaves for each value of the eligible weights."""
        count = sum(weight.size for weight in self._selection.eligible)
        return 8 * (target_bytes - (self.smallest() or self.fixed)) / count

    def _without_calibration(self, weight: Weight, choice: Choice | None) -> int:
        if choice is None:
            return self.of_floats(weight)
        shape, dtype = weight.shape, weight.variable.dtype
        if choice.granularity == "coded":
            return self.of(
                weight,
                choice,
                _codebooks.Spec.of(_codebooks.CODED, shape, "float32", weight.channel_axes),
            )
        clusters = max(2 ** int(choice.bits), 3 if weight.key in self._selection.with_zeros else 2)
        return self.of(weight, choice, Spec(shape, dtype, clusters))


class RuntimeSizes:
    """Estimates for a runtime's file, with the methods of `Sizes`.

    How large the graph is shows only once it is converted. So `budgets` measures a real file,
    and corrects `fixed`.
    """

    def __init__(self, model: keras.Model, selection: Selection, target: Target) -> None:
        self._model, self._selection, self._target = model, selection, target
        self._generation = None
        if selection.request.target_bytes and selection.request.activations in (None, "dynamic"):
            self._generation = Generation.if_possible(model, target)
        self.fixed = sum(map(self.of_floats, selection.others))
        self.fixed += target.graph_bytes * len(selection.others + selection.eligible)
        self.fixed += self._generation.extra_bytes() if self._generation else 0

    def measure(self, contents: Mapping[Weight, _codebooks.Content], batches: list[Any]) -> int:
        """The size of the usual file, which for a language model is its generator."""
        if self._generation:
            return self._generation.size_with(contents)
        activations = self._selection.request.activations
        return runtime_bytes(self._model, contents, self._target, activations, batches)

    def of_floats(self, weight: Weight) -> int:
        return 4 * weight.size

    def of(self, weight: Weight, choice: Choice, spec: Spec) -> int:
        # A smoothed kernel has no offsets, so the file leaves them out.
        is_smoothed = spec.column_factors and not weight.is_looked_up
        size = self._target.bytes_of(spec) - is_smoothed * 4 * spec.size // spec.channels
        is_mixed = choice.granularity == "mixed"  # Its last rows are stored with fewer bits.
        return size - is_mixed * int(spec.size * (spec.bits - choice.bits) / 8)

    def smallest(self) -> int:
        """A lower bound, which counts only the narrowest indices."""
        count = sum(weight.size for weight in self._selection.eligible)
        return count * min(self._target.bits) // 8
