"""Adds up, over the batches, what the gradients say about one use of a weight."""

from typing import Any

import numpy as np

from weightbook.compression._measure.outer_products import OuterProducts

# This share of the importance is spread evenly, since a channel that was inactive on the
# calibration data may be active on other data.
_MIN_EVEN_SHARE = 0.02


class Sums:
    """The running sums for one use of a weight."""

    def __init__(self, channels: int, columns: int) -> None:
        self._channels, self._columns = channels, columns
        self.importance = np.zeros(channels)
        self.sample_count = 0.0
        self.multiplications = 0.0
        self.by_channel, self._by_column = OuterProducts(), OuterProducts()
        self._window_means = OuterProducts()
        self._diagonal = np.zeros(columns, np.float32)
        self._lookup_counts = np.zeros(channels)
        self._effect_sum, self._root_sum = 0.0, 0.0

    def add(
        self,
        importance: Any = None,
        diagonal: np.ndarray | None = None,
        ids: np.ndarray | None = None,
        samples: Any = None,
        effects: np.ndarray | None = None,
        products: float = 0.0,
        channel_samples: np.ndarray | None = None,
        window_means: np.ndarray | None = None,
    ) -> None:
        """Adds one batch.

        A product gives `importance`, `samples`, `effects` and `products`. A lookup gives `ids` and
        `samples`. Any other use gives `importance` and `samples` or, for a vector, `diagonal`.

        Args:
            importance: The squared gradient of each channel.
            diagonal: The squared gradient of each column.
            ids: The row that each sample looked up.
            samples: `[n, columns]`, whose outer products make the Hessian.
            effects: For each sample, the squared gradient at the product's output.
            products: How many inputs the weight was multiplied with.
            channel_samples: `[n, channels]`, whose outer products make the channels' covariance.
            window_means: See `Factors`.
        """
        stands_for = 1.0
        if channel_samples is not None:
            sizes = np.linalg.norm(channel_samples, axis=1)  # They count as `effects` do, below.
            self.by_channel.add(channel_samples[sizes > 0] / np.sqrt(sizes[sizes > 0, None]))
        if ids is not None:
            rows, squares = ids % self._channels, np.einsum("ij,ij->i", samples, samples)
            importance = np.bincount(rows, squares, self._channels)
            self._lookup_counts += np.bincount(rows, squares > 0, self._channels)
        if effects is not None:
            # A sample counts by the root of its effect, so that a few do not make up the whole
            # Hessian. `hessian` brings the total back to its true size.
            roots = np.sqrt(effects)
            self._effect_sum += effects.sum(dtype=np.float64)
            self._root_sum += roots.sum(dtype=np.float64)
            self.multiplications += float(products) * self._channels * self._columns
            stands_for = float(products) / max(len(samples), 1)
            counts, factors = roots > 0, np.sqrt(roots[roots > 0, None])
            samples = samples[counts] * factors
            if window_means is not None:
                self._window_means.add(window_means[counts] * factors)
        if diagonal is None:
            self.sample_count += len(samples) * stands_for
            self._by_column.add(samples)
        else:
            self._diagonal += diagonal
        self.importance += importance

    def hessian(self) -> list[np.ndarray]:
        # A transposed convolution measures one position of its kernel, which stands for them all.
        blocks = self._by_column.blocks() or [self._diagonal]
        positions = self._columns // sum(map(len, blocks))
        return [block * self._scale() for block in blocks] * positions

    def add_shared_costs(self, blocks: list[np.ndarray], count: int) -> None:
        """Adds to a convolution's Hessian, in which each place has the same input channels."""
        if len(means := self._window_means.blocks()) == 1 and blocks[0].ndim > 1:
            channels = np.arange(self._columns) % len(means[0])
            for block, own in zip(blocks, np.array_split(channels, len(blocks)), strict=True):
                block += means[0][np.ix_(own, own)] * (self._scale() / count)

    def _scale(self) -> np.float64:
        return np.float64(self._effect_sum / self._root_sum if self._root_sum else 1)

    def importance_shares(self, passes: int) -> np.ndarray:
        # The Good-Turing estimate: the share of lookups whose row was seen only once is the chance
        # that the next one is of a row that was never seen.
        counts = self._lookup_counts
        unseen = (counts == passes).sum() * passes / max(counts.sum(), 1)
        even = min(1, max(_MIN_EVEN_SHARE, unseen))
        return (1 - even) * self.importance / self.importance.sum() + even / self._channels
