"""Fits an entropy-coded grid to one weight, and estimates what each number of bits would lose.

With an entropy coder, a value's cost is set by the step of its grid, and not by a count of
centroids. So each value can have the precision that it deserves. The loss is least when an error
of one step costs the same everywhere, which a scale for each channel and each column achieves.
One number is left, that common cost, and a search sets it so that the weight fills its bytes.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from weightbook import _codebooks, _packed_file
from weightbook._codebooks import Codebook, Spec
from weightbook._model import Weight
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._plan import Choice
from weightbook.compression._solve import matrix
from weightbook.compression._solve.channel_feedback import ChannelFeedback
from weightbook.compression._solve.compensation import FactoredHessian, Rounded

# Importances are raised to this power. The calibration data overrates the channels that it happens
# to use, such as the words of its topics, and here the others would get no bits at all. From 0.4 to
# 0.7 there was little difference, on validation data for two transformers and a CNN.
_FLATTENING = 0.6
# A channel's largest value is at most this many steps, which leaves room below 127 for the errors
# that compensation adds to it.
_MAX_STEPS = 104
# The most that a value is moved towards zero before it is rounded, in steps. Each is tried on a
# sample. A pull usually pays, but not where the larger errors that it feeds back cost more bits.
_MAX_PULLS = 0.35, 0.0
# The steps that are tried on a sample, in octaves from the RMS of the values.
_SAMPLED_OCTAVES = np.array([-9.0, -6, -4, -3, -2, -1, 0, 1, 2, 3.5])
# The search ends once it leaves less than this share of a weight's bytes unused.
_UNUSED_SHARE = 0.004
# Each trial rounds the whole weight. After this many, any that fits will do.
_ENOUGH_TRIALS = 5
# An offset is stored for a column only if it saves this many bits.
_BITS_OF_OFFSET = 32


@dataclasses.dataclass(frozen=True)
class _RateAwareSearch:
    """Rounds to integers, with a pull towards zero, where they take fewer bits.

    If the values are normal with variance v, an integer q takes about `q^2 / 2v` nats, and at the
    best trade a nat is worth a squared error of 1/6. So x is best rounded from `x / (1 + 1/12v)`.
    A value's variance is taken to be that of its channel times a factor for its column.
    """

    channel_variances: np.ndarray
    column_factors: np.ndarray
    max_pull: float
    zero_index = 128

    def nearest(self, values: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variances = np.multiply.outer(12 * self.column_factors[columns], self.channel_variances)
        pull = (values / (variances + 1)).clip(-self.max_pull, self.max_pull)
        integers = np.rint(values - pull).clip(-127, 127)
        return integers + self.zero_index, integers


@dataclasses.dataclass(frozen=True)
class _Curve:
    """The bits and the loss of a sample of channels, at each of `_SAMPLED_OCTAVES`."""

    max_pull: float
    bits: np.ndarray
    losses: np.ndarray

    def loss_at(self, bits: float) -> float:
        logarithms = np.log(np.maximum(self.losses, 1e-300))
        return math.exp(np.interp(bits, self.bits[::-1], logarithms[::-1]))

    def octave_at(self, bits: float) -> float:
        return float(np.interp(bits, self.bits[::-1], _SAMPLED_OCTAVES[::-1]))


class CodedFitter:
    """Fits an entropy-coded grid to one weight. It has the methods of `Fitter`."""

    def __init__(self, weight: Weight, curvature: Curvature) -> None:
        self.weight = weight
        self._spec = _codebooks.Spec.of(
            _codebooks.CODED, weight.shape, "float32", weight.channel_axes
        )
        flattened = curvature.importance**_FLATTENING
        self._feedback = ChannelFeedback(
            dataclasses.replace(curvature, importance=flattened / flattened.sum())
        )
        self._importance = self._feedback.importance
        hessian = FactoredHessian.of(curvature.blocks, curvature.keeps_zeros)
        scales = _coarse(np.sqrt(np.median(hessian.costs) / hessian.costs))
        offsets = np.zeros_like(scales) if curvature.keeps_zeros else _offsets(matrix.read(weight))
        self._column_factors = np.stack([scales, offsets])
        self._hessian = hessian.scaled(scales)

        values = self._values()
        self._least_scales = np.abs(values).max(0) / _MAX_STEPS
        squares = np.square(values, out=values)
        self._variances = squares.mean(0, dtype=np.float64)
        by_column = squares @ (1 / np.maximum(self._variances, 1e-30)).astype(np.float32)
        self._variance_factors = by_column / (by_column.mean() or 1)
        # The ramp makes equal channels pass from one coarse scale to the next one at a time.
        scales = np.exp2(np.linspace(0, 0.25, len(self._importance))) / np.sqrt(self._importance)
        relative = self._variances / scales**2
        typical = np.median(relative[relative > 0]) if relative.any() else 1 / scales[0] ** 2
        self._unit_scales = scales * math.sqrt(typical)
        self._curves = list(map(self._try_on_sample, _MAX_PULLS))

    def spec(self, choice: Choice) -> Spec:
        return self._spec

    def estimate_losses(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        return {c: min(curve.loss_at(c.bits) for curve in self._curves) for c in choices}

    def fit(self, choice: Choice) -> Codebook:
        """The finest grid that is found whose tensor keeps to `coded_bytes`."""
        limit, values = _packed_file.coded_bytes(self._spec, choice.bits), self._values()
        aim = limit * (1 - _UNUSED_SHARE / 2)
        curve = min(self._curves, key=lambda curve: curve.loss_at(choice.bits))
        octave, too_fine = curve.octave_at(choice.bits), -math.inf
        best, best_octave = None, math.inf
        for count in range(1, 4 * _ENOUGH_TRIALS):
            scales = self._scales(octave)
            indices = self._indices(values, scales, curve.max_pull)
            trial = self._codebook(indices, scales, self._column_factors)
            size = _packed_file.encode_coded(trial).size
            if size <= limit:
                best, best_octave = trial, octave
                is_full = size >= limit * (1 - _UNUSED_SHARE)
                if is_full or count >= _ENOUGH_TRIALS or octave <= _SAMPLED_OCTAVES[0]:
                    break
            elif best is not None and count >= _ENOUGH_TRIALS:
                break
            else:
                too_fine = octave
            # The sample's curve gives the slope. If the trials keep missing, it aims lower.
            aimed_bits = choice.bits * aim / size * 0.98 ** max(0, count + 1 - _ENOUGH_TRIALS) ** 2
            octave += curve.octave_at(aimed_bits) - curve.octave_at(choice.bits)
            if not too_fine < octave < best_octave:
                octave = _between(too_fine, best_octave)
        return best or self._zeros()

    def _values(self, channels: np.ndarray | slice = slice(None)) -> np.ndarray:
        return matrix.without_factors(matrix.read(self.weight, channels), self._column_factors)

    def _scales(self, octave: float) -> np.ndarray:
        """Each channel's step. A higher `octave` is coarser, and takes fewer bits."""
        return _coarse(np.maximum(self._unit_scales * 2.0**octave, self._least_scales))

    def _indices(self, values: np.ndarray, scales: np.ndarray, max_pull: float) -> np.ndarray:
        indices = np.empty(values.shape, np.uint8)

        def round_part(channels: np.ndarray, targets: np.ndarray) -> np.ndarray:
            rounded = self._round(targets, scales[channels], self._variances[channels], max_pull)
            indices[:, channels] = rounded.indices
            return (rounded.indices - np.float32(128)) * scales[channels]

        self._feedback.round(values, round_part)
        return indices

    def _round(
        self, values: np.ndarray, scales: np.ndarray, variances: np.ndarray, max_pull: float
    ) -> Rounded:
        in_steps = (variances / scales / scales).astype(np.float32)
        search = _RateAwareSearch(in_steps, self._variance_factors, max_pull)
        return self._hessian.round(values / scales, search)

    def _try_on_sample(self, max_pull: float) -> _Curve:
        """Rounds the sample at every octave, side by side."""
        channels, counts = matrix.sample_channels(self._importance * self._variances + 1e-300)
        scales = np.stack([self._scales(octave)[channels] for octave in _SAMPLED_OCTAVES])
        values = np.tile(self._values(channels), len(scales))
        variances = np.tile(self._variances[channels], len(scales))
        indices, _, losses = self._round(values, scales.ravel(), variances, max_pull)
        integers = np.split((indices - np.uint8(128)).view(np.int8).T, len(scales))
        bits = [_packed_file.mean_bits(each, counts) for each in integers]
        losses = losses.reshape(scales.shape) * np.square(scales, dtype=np.float64)
        return _Curve(
            max_pull, np.minimum.accumulate(bits), losses @ (self._importance[channels] * counts)
        )

    def _codebook(self, indices: np.ndarray, scales: np.ndarray, columns: np.ndarray) -> Codebook:
        arrays = {
            "indices": matrix.in_shape(indices, self._spec.shape, self.weight),
            "grid_scales": scales.reshape(self._spec.scales_shape),
            "columns": columns,
        }
        return Codebook.from_arrays(self._spec, arrays)

    def _zeros(self) -> Codebook:
        """What is left when even the scales do not fit."""
        scales = _coarse(np.full(len(self._importance), np.median(self._unit_scales)))
        columns = np.ones_like(self._column_factors) * [[1], [0]]
        return self._codebook(np.full(self._spec.size, 128, np.uint8), scales, columns)


def _between(low: float, high: float) -> float:
    """The middle or, if one end is still open, an octave from the other."""
    return low + 1 if math.isinf(high) else high - 1 if math.isinf(low) else (low + high) / 2


def _offsets(values: np.ndarray) -> np.ndarray:
    """Each column's mean, where that saves bits. The rows of an embedding share a large one."""
    means, variances = values.mean(1), values.var(1)
    saved_bits = values.shape[1] / 2 * np.log2(1 + means**2 / np.maximum(variances, 1e-20))
    return np.where(saved_bits > _BITS_OF_OFFSET, means, 0)


def _coarse(scales: np.ndarray) -> np.ndarray:
    """Rounds to four float32 values in each octave, which take only a few bits to store."""
    bits = np.clip(scales, 1e-30, 1e30).astype(np.float32).view(np.uint32)
    return ((bits + 2**20) >> 21 << 21).view(np.float32)
