"""Fits an integer grid to one weight, and estimates what each choice of grid would lose."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from weightbook import _codebooks
from weightbook._codebooks import Codebook, Spec
from weightbook._model import Weight
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._plan import Choice
from weightbook.compression._solve import matrix
from weightbook.compression._solve.channel_feedback import ChannelFeedback
from weightbook.compression._solve.compensation import FactoredHessian, Rounded
from weightbook.export._runtime.target import Target

# The scales that are tried, as shares of the one that just covers every value. A smaller scale
# clips a few values, and rounds all the others more finely.
_SCALE_SHARES = {2: np.linspace(1, 0.2, 17), 4: np.linspace(1, 0.45, 12), 8: np.ones(1)}
# Compensation spreads the values, which that search cannot foresee. So each channel is then
# rounded with these multiples of its scales, and keeps the best.
_SCALE_MULTIPLES = 1.0, 0.93, 1.07, 1.15
# A grid that lacks its lowest integer tries these too, which wins back most of what that loses.
_MORE_MULTIPLES = 0.965, 1.035
# At 2 bits, rounding leans so hard on the calibration data that new inputs lose this much more.
_TWO_BIT_OVERFITTING = 3
# Smoothing scales a column by this power of its size, over one of these powers of its cost. The
# scales take an op in the runtime, so they must lower the loss by this share.
_SIZE_POWER, _COST_POWERS, _LEAST_GAIN = 0.7, (0.1, 0.18), 0.05
_WIDE, _NARROW = Choice(8, "channel"), Choice(4, "channel")
# The search takes this many values at a time, which stay in the processor's cache.
_CHUNK_SIZE = 2**16


@dataclasses.dataclass(frozen=True)
class _GridSearch:
    """Rounds to a grid, for `FactoredHessian.round`. `scales` are `[blocks, channels]`."""

    scales: np.ndarray
    block_length: int
    lowest: int
    highest: int
    zero_index: int

    def nearest(self, values: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = self.scales[columns // self.block_length]
        integers = np.rint(values / scales).clip(self.lowest, self.highest)
        return integers + self.zero_index, integers * scales


class GridFitter:
    """Fits a grid to one weight, given its curvature. It has the methods of `Fitter`."""

    def __init__(self, weight: Weight, curvature: Curvature, target: Target) -> None:
        self.weight, self._target = weight, target
        self._feedback = ChannelFeedback(curvature)
        self._importance = self._feedback.importance
        self._hessian = FactoredHessian.of(curvature.blocks, curvature.keeps_zeros)
        values, self._column_factors = matrix.read(weight), None
        is_constrained = weight.variable.constraint is not None
        self._stays_positive = is_constrained and values.min() >= 0
        if matrix.wants_column_factors(weight, curvature) and not is_constrained:
            self._column_factors = matrix.column_factors(values)
            self._hessian = self._hessian.scaled(self._column_factors[0])
        squares = np.square(matrix.without_factors(values, self._column_factors))
        self._sensitivities = self._importance * (self._hessian.costs @ squares) + 1e-300

    def smooth(self, curvature: Curvature, power: float | None) -> float:
        """Gives the columns scales, if that pays, which even out their sizes and their costs.

        That also shrinks the largest inputs, as in SmoothQuant (Xiao et al., 2023). The runtimes
        round a token's inputs in equal steps, and in a language model a few are 30 times the rest.

        It returns the power that it chose, or 0 for no scales. Pass that to skip the search.
        """
        if self.weight.variable.constraint is not None or not self._hessian.has_feedback:
            return 0
        bits, granularity = self._target.codebooks(self.weight, is_static=False)[-1]
        choice = Choice(4, granularity if bits == 4 else "channel")
        squares = np.concatenate([np.diag(block) for block in curvature.blocks]).astype(np.float64)
        given, hessian = self._column_factors, self._hessian
        old, offsets = (np.ones(len(squares)), 0 * squares) if given is None else given
        sizes = np.sqrt(np.square(self._values()) @ curvature.importance.astype(np.float32)) * old
        sizes = np.maximum(sizes, sizes.mean() / 100 or 1)
        channels, counts = matrix.sample_channels(self._sensitivities)

        def scale_with(power: float) -> np.ndarray:
            self._column_factors, self._hessian, scales = given, hessian, old
            if power:
                scales = sizes**_SIZE_POWER * (hessian.costs / old**2) ** -power
                scales = (scales / scales.mean()).astype(np.float32)
                self._column_factors = np.stack([scales, offsets], dtype=np.float32)
                self._hessian = hessian.scaled((scales / old).astype(np.float32))
            return scales

        def loss_with(power: float) -> float:
            # The norm of the mean squares stands for the square of a token's largest input.
            noise = self._target.input_noise * np.linalg.norm(squares * scale_with(power) ** 2)
            gains = np.square(self._values(channels)).sum(0) * curvature.importance[channels]
            loss = self.estimate_losses([choice])[choice] + noise * (gains @ counts)
            return loss if power else loss * (1 - _LEAST_GAIN)

        power = min([0.0, *_COST_POWERS], key=loss_with) if power is None else power
        scale_with(power)
        return power

    def spec(self, choice: Choice) -> Spec:
        has_factors = self._column_factors is not None
        choice = _WIDE if choice.granularity == "mixed" else choice
        return dataclasses.replace(
            self._target.grid(self.weight, int(choice.bits), choice.granularity),
            column_factors=has_factors,
        )

    def fit(self, choice: Choice) -> Codebook:
        if choice.granularity == "mixed":
            return self._fit_mixed(choice)
        spec, values = self.spec(choice), self._values()
        multiples = self._multiples(spec)
        length = spec.block_size or len(values)
        indices = np.empty(values.shape, np.uint8)
        scales = np.empty((len(values) // length, values.shape[1]), np.float32)

        def round_part(channels: np.ndarray, targets: np.ndarray) -> np.ndarray:
            first = self._search_scales(targets, spec)
            tried = np.hstack([_as_stored(first * multiple, spec) for multiple in multiples])
            trials = self._round(np.tile(targets, len(multiples)), tried, spec)
            best = matrix.best_trials(trials.losses.reshape(len(multiples), -1))
            indices[:, channels], scales[:, channels] = trials.indices[:, best], tried[:, best]
            integers = trials.indices[:, best] - np.float32(spec.zero_index)
            return integers * tried[:, best].repeat(length, 0)

        self._feedback.round(values, round_part)
        arrays = {
            "indices": matrix.in_shape(indices, spec.shape, self.weight),
            "grid_scales": matrix.in_shape(scales, spec.scales_shape, self.weight),
            "columns": self._column_factors,
        }
        return Codebook.from_arrays(spec, arrays)

    def estimate_losses(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        channels, counts = matrix.sample_channels(self._sensitivities)
        values, losses = self._values(channels), {}
        mixed = [choice for choice in choices if choice.granularity == "mixed"]
        for choice in (c for c in choices if c not in mixed):
            spec = self.spec(choice)
            rounded = self._round(values, self._search_scales(values, spec), spec)
            losses[choice] = float(rounded.losses @ (self._importance[channels] * counts))
            if spec.bits == 2 and self._hessian.has_feedback:
                losses[choice] *= _TWO_BIT_OVERFITTING
        for choice in mixed:  # `choices` then has `_NARROW` and `_WIDE` too.
            share = self._sensitivities[self._wide_rows(choice) :].sum() / self._sensitivities.sum()
            losses[choice] = share * losses[_NARROW] + (1 - share) * losses[_WIDE]
        return losses

    def _fit_mixed(self, choice: Choice) -> Codebook:
        """An 8-bit grid whose last rows fit into 4 bits. `Matrix.parts` splits it for export."""
        wide, narrow, count = self.fit(_WIDE), self.fit(_NARROW), self._wide_rows(choice)
        last = narrow.arrays
        last["indices"] = narrow.indices + np.uint8(wide.spec.zero_index - narrow.spec.zero_index)
        roles = "indices", "grid_scales"
        joined = {r: np.concatenate([wide.arrays[r][:count], last[r][count:]]) for r in roles}
        return Codebook.from_arrays(wide.spec, wide.arrays | joined)

    def _wide_rows(self, choice: Choice) -> int:
        return int(self.weight.shape[0] * (choice.bits - 4) / 4)

    def _multiples(self, spec: Spec) -> tuple[float, ...]:
        # Without compensation the search is exact, and 8 bits have too little to gain.
        if not self._hessian.has_feedback or spec.bits == 8:
            return (1.0,)
        return _SCALE_MULTIPLES + (_MORE_MULTIPLES if spec.clusters < 2**spec.bits else ())

    def _values(self, channels: np.ndarray | slice = slice(None)) -> np.ndarray:
        return matrix.without_factors(matrix.read(self.weight, channels), self._column_factors)

    def _round(self, values: np.ndarray, scales: np.ndarray, spec: Spec) -> Rounded:
        lowest, highest = self._target.integer_range(self.weight, spec)
        lowest = 0 if self._stays_positive else lowest
        length = spec.block_size or len(values)
        search = _GridSearch(scales, length, lowest, highest, spec.zero_index)
        return self._hessian.round(values, search)

    def _search_scales(self, values: np.ndarray, spec: Spec) -> np.ndarray:
        """The `[blocks, channels]` scales at which plain rounding loses the least."""
        lowest, highest = self._target.integer_range(self.weight, spec)
        length, found = spec.block_size or len(values), []
        costs = self._hessian.costs / self._hessian.costs.max()
        costs = costs.astype(np.float32).reshape(-1, length)
        step = max(1, _CHUNK_SIZE // len(values))
        for start in range(0, values.shape[1], step):
            blocks = np.ascontiguousarray(values[:, start : start + step].T)
            blocks = blocks.reshape(len(blocks), -1, length)
            covering = np.maximum(blocks.max(2) / highest, blocks.min(2) / lowest)
            trials = _as_stored(np.multiply.outer(_SCALE_SHARES[spec.bits], covering), spec)
            losses = []
            for scales in trials[..., None]:
                errors = blocks - np.rint(blocks / scales).clip(lowest, highest) * scales
                losses.append(np.einsum("cbi,cbi,bi->cb", errors, errors, costs))
            found.append(np.take_along_axis(trials, np.argmin(losses, 0)[None], 0)[0])
        return np.ascontiguousarray(np.concatenate(found).T)


def _as_stored(scales: np.ndarray, spec: Spec) -> np.ndarray:
    """The float32 values that these scales have once they are stored."""
    dtype = spec.arrays()["grid_scales"].dtype
    scales = np.clip(scales, _codebooks.MIN_GRID_SCALE, np.finfo(dtype).max)
    return scales.astype(dtype).astype(np.float32)
