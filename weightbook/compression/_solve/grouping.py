"""Decides which channels of a weight share a codebook, and how many bits each codebook has."""

import numpy as np

from weightbook.compression._plan import MAX_BITS, Choice

# The limits of a channel's scale. They keep it a normal float16, even after it is adjusted.
MIN_SCALE, _MAX_SCALE = 1e-4, 1e4
# The relative squared error that is left at 1, 2, ... bits. These are a little above the figures
# for the best quantizer of a normal distribution (0.36, 0.12, 0.035, ...).
_ERROR_AT_WIDTH = np.array([0.45, 0.14, 0.04, 0.011, 0.003, 8e-4, 2e-4, 5e-5])
# More groups fit the channels better, but each needs centroids. Groups are added until those would
# take this share of the weight's bytes.
_CENTROID_SHARE = 0.02
# With 8 widths, this keeps a group's number within a byte.
_MAX_GROUPS_PER_WIDTH = 16
# Wide codebooks slow down training, so mixed bits exceed this only where their mean is near it.
_USUAL_MAX_BITS = 6


class Channels:
    """Statistics of a weight's channels, and the groups that follow from them.

    Attributes:
        scales: Each channel's RMS relative to the others', as float16. Divided by it, channels of
            different sizes can share centroids.
        sensitivities: What a given relative error would cost in each channel.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        column_costs: np.ndarray,
        importance: np.ndarray,
        is_measured: bool,
        one_group: bool = False,
    ) -> None:
        """Takes values `[columns, channels]`, and what an error costs along each axis."""
        self._columns, self._count = matrix.shape
        self._is_measured = is_measured
        self._upgrades: dict[int, np.ndarray] = {}
        self._most_per_width = 1 if one_group else _MAX_GROUPS_PER_WIDTH
        shares = (column_costs / column_costs.sum()).astype(np.float32)
        squares = np.square(matrix / (np.abs(matrix).max() or 1))
        mean_squares = (shares @ squares).astype(np.float64)
        relative = np.sqrt(mean_squares / (mean_squares.mean() or 1))
        scales = np.where(mean_squares > 0, np.clip(relative, MIN_SCALE, _MAX_SCALE), 0)
        self.scales = scales.astype(np.float16)
        self.sensitivities = importance * np.maximum(relative, MIN_SCALE) ** 2
        kurtosis = shares @ np.square(squares, out=squares) / np.maximum(mean_squares**2, 1e-300)
        self._kurtosis_ranks = np.argsort(np.argsort(-kurtosis, kind="stable"))

    def groups(self, choice: Choice) -> tuple[np.ndarray, tuple[int, ...]]:
        """The codebook of each channel, and the bits of each codebook."""
        bits, count = int(choice.bits), self._count
        if choice.granularity == "tensor":
            return np.zeros(count, np.intp), (bits,)
        if choice.granularity == "channel":
            return np.arange(count), (bits,) * count
        is_mixed = choice.granularity == "mixed"
        widths = self.mixed_widths(choice.bits) if is_mixed else np.full(count, bits)
        affordable = _CENTROID_SHARE * widths.sum() * self._columns / 32  # In float32 centroids.
        needed = (2 ** np.unique(widths)).sum()  # For one group of each width.
        per_width = int(np.clip(affordable / needed, 1, self._most_per_width))
        # Channels whose values have a similar distribution, by kurtosis, share one codebook. The
        # logarithm leaves those with the most extreme outliers in groups of very few.
        bands = (np.log1p(self._kurtosis_ranks) / np.log(count + 1) * per_width).astype(np.intp)
        present, groups = np.unique(widths * per_width + bands, return_inverse=True)
        return groups, tuple((present // per_width).tolist())

    def mixed_widths(self, mean_bits: float) -> np.ndarray:
        """The bits of each channel. All get one, and each further bit goes where it gains most."""
        widest = min(MAX_BITS, max(_USUAL_MAX_BITS, int(mean_bits) + 2))
        if widest not in self._upgrades:
            self._upgrades[widest] = self._upgrades_in_order(widest)
        extra_bits = int((mean_bits - 1) * self._count)
        return 1 + np.bincount(self._upgrades[widest][:extra_bits], minlength=self._count)

    def _upgrades_in_order(self, widest: int) -> np.ndarray:
        """The channel that gets each further bit."""
        # Without data, a channel of small values may matter as much as any. The small power then
        # makes the sensitivities nearly equal, and keeps their order to break ties.
        sensitivities = self.sensitivities if self._is_measured else self.sensitivities**0.01
        gains = np.outer(sensitivities, -np.diff(_ERROR_AT_WIDTH[:widest])).ravel()
        return np.argsort(-gains, kind="stable") // (widest - 1)
