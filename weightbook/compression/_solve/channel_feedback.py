"""Rounds a matrix's channels in a few parts, and lets later parts make up for the error so far.

`compensation` does this along the columns, which works as far as a layer's inputs are correlated.
The gradients at its outputs are correlated too, so an error in one channel can be undone in others.
YAQA (Tseng et al., 2025) does both for every value. A few parts get most of that gain, and each
is still rounded as one wide matrix.
"""

from collections.abc import Callable

import numpy as np

from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve.compensation import FactoredBlock

# Each part takes Python's loop over the columns. On MiniLM, twelve parts lose only 2% less. On
# SmolLM2, twelve parts and less damping of the channels' covariance together lose 7% less.
_PARTS, _PARTS_OF_LANGUAGE_MODELS = 4, 12
# Without feedback the parts only bound the temporary arrays. With this many channels, NumPy's work
# on a column outweighs the cost of calling it.
_PLAIN_PART_SIZE = 2048


class ChannelFeedback:
    """The parts of one weight's channels, and how each is moved by the errors before it.

    Attributes:
        importance: That of the curvature, less what later parts can make up for.
    """

    def __init__(self, curvature: Curvature) -> None:
        self.importance, self._keeps_zeros = curvature.importance.copy(), curvature.keeps_zeros
        count, covariance = len(self.importance), curvature.channel_covariance
        self._shifts: list[np.ndarray] = []
        if covariance is None:
            self._parts = np.array_split(np.arange(count), -(-count // _PLAIN_PART_SIZE))
            return
        block, start = FactoredBlock.of(covariance), 0
        assert block.feedback is not None
        parts = _PARTS_OF_LANGUAGE_MODELS if curvature.is_of_language else _PARTS
        self._parts = np.array_split(block.order, min(parts, count))
        for channels in self._parts:
            steps = slice(start, start + len(channels))
            # The factors are for one channel at a time. This takes out the feedback within a part.
            within = block.feedback[steps, steps]
            self._shifts.append(np.linalg.solve(within, block.feedback[steps, :start]).T)
            remaining = block.costs[channels] @ np.square(within)
            self.importance[channels] *= remaining / np.diag(covariance)[channels]
            start = steps.stop

    def round(
        self, matrix: np.ndarray, round_part: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> None:
        """Calls `round_part(channels, targets)` for each part, which gives the rounded targets."""
        errors = np.empty((len(matrix), 0), np.float32)
        for i, channels in enumerate(self._parts):
            values = matrix.take(channels, 1)
            if self._shifts:
                shifts = errors @ self._shifts[i]
                shifts = np.where(values == 0, 0, shifts) if self._keeps_zeros else shifts
                rounded = round_part(channels, values + shifts)
                errors = np.hstack([errors, values - rounded], dtype=np.float32)
            else:
                round_part(channels, values)
