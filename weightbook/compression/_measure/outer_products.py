"""A running sum of the outer products of samples."""

import math

import numpy as np

# The sum is kept as diagonal blocks of at most this many columns: 64 MiB each, in float32.
MAX_BLOCK_SIZE = 4096
# With this many, the product takes far longer than the writing. More would only take memory.
_ENOUGH_SAMPLES = 500


class OuterProducts:
    """Adds samples in bulk. For a few, it takes longer to write the matrix than to multiply."""

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._waiting: list[np.ndarray] = []

    def add(self, samples: np.ndarray) -> None:
        """Takes `[n, columns]`."""
        self._waiting.append(samples)
        if sum(map(len, self._waiting)) >= min(samples.shape[1], _ENOUGH_SAMPLES):
            self.blocks()

    def blocks(self) -> list[np.ndarray]:
        """The sum so far. It has no blocks if nothing was added."""
        if self._waiting:
            samples, self._waiting = np.concatenate(self._waiting), []
            parts = np.array_split(samples, math.ceil(samples.shape[1] / MAX_BLOCK_SIZE), axis=1)
            added = [part.T @ part for part in parts]
            for total, block in zip(self._blocks, added, strict=False):
                total += block
            self._blocks = self._blocks or added
        return self._blocks
