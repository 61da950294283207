"""Rounds a matrix one column at a time, and lets later columns make up for the error so far.

This is the method of GPTQ (Frantar et al., 2022), in the form that needs no inverse. With the
Hessian written as `(I + U) D (I + U)^T`, column j is moved by the earlier errors times `U[:, j]`,
and then rounded. That rounding's squared error, times `D[j]`, is its part of the loss.

Matrices here are `[columns, channels]`, so that each step reads contiguous memory.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

# Columns are rounded in runs of this many, each in parts of this many. The errors from before a
# run or a part reach it in one matrix product, which leaves little to do for each column in Python.
_RUN_LENGTH, _PART_LENGTH = 128, 16


@dataclasses.dataclass(frozen=True)
class FactoredBlock:
    """One diagonal block of a Hessian, as U and D.

    Attributes:
        order: The columns in the order of rounding. The costliest come first, while the most
            columns are left to make up for them.
        feedback: `feedback[j, i]` is how much of step i's error moves step j. It is None if only
            the Hessian's diagonal is known, and nothing moves.
        costs: D: what a unit of squared rounding error costs, in each column.
    """

    order: np.ndarray
    feedback: np.ndarray | None
    costs: np.ndarray

    @classmethod
    def of(cls, hessian: np.ndarray) -> "FactoredBlock":
        """Takes a positive definite matrix, or only its diagonal."""
        if hessian.ndim == 1:
            return cls(np.arange(len(hessian)), None, hessian)
        order = np.argsort(-np.diag(hessian), kind="stable")
        # Cholesky gives a lower triangle. With the order reversed, that is the upper one we need.
        backwards = order[::-1]
        lower = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)].astype(np.float64))
        roots, costs = np.diag(lower), np.empty(len(order))
        costs[backwards] = roots**2
        return cls(order, np.ascontiguousarray((lower / roots)[::-1, ::-1].T, np.float32), costs)


class FactoredHessian:
    """A block-diagonal Hessian, ready to round with.

    Attributes:
        costs: What a unit of squared rounding error costs, in each column.
        has_feedback: Whether any column can make up for another.
        keeps_zeros: Whether a value that is zero stays so. Later columns make up for that too.
    """

    def __init__(self, blocks: list[FactoredBlock], keeps_zeros: bool) -> None:
        self.keeps_zeros = keeps_zeros
        ends = np.cumsum([len(block.order) for block in blocks])
        self._blocks = [
            (slice(end - len(block.order), end), block)
            for end, block in zip(ends, blocks, strict=True)
        ]
        self.costs = np.concatenate([block.costs for block in blocks])
        self.has_feedback = any(block.feedback is not None for block in blocks)

    @classmethod
    def of(cls, blocks: list[np.ndarray], keeps_zeros: bool = False) -> "FactoredHessian":
        return cls([FactoredBlock.of(block) for block in blocks], keeps_zeros)

    def scaled(self, factors: np.ndarray) -> "FactoredHessian":
        """The same loss, for a matrix whose columns are yet to be multiplied by `factors`."""
        blocks = []
        for columns, block in self._blocks:
            own, feedback = factors[columns], block.feedback
            if feedback is not None:
                feedback = feedback * own[block.order] / own[block.order, None]
            blocks.append(FactoredBlock(block.order, feedback, block.costs * own**2))
        return FactoredHessian(blocks, self.keeps_zeros)

    def round(self, matrix: np.ndarray, search: "Search") -> "Rounded":
        """Gives each value a centroid, so that the loss of the whole matrix stays low."""
        indices, targets = np.empty(matrix.shape, np.uint8), np.empty_like(matrix)
        losses = np.zeros(matrix.shape[1])
        search = _KeepingZeros(search, matrix == 0) if self.keeps_zeros else search
        for columns, block in self._blocks:
            losses += _round_block(
                matrix[columns], block, columns.start, search, indices[columns], targets[columns]
            )
        return Rounded(indices, targets, losses)


class Rounded(NamedTuple):
    """A rounded matrix.

    Attributes:
        indices: Of the centroid that each value got.
        targets: The values as they were rounded, after the earlier errors had moved them.
        losses: Of each channel.
    """

    indices: np.ndarray
    targets: np.ndarray
    losses: np.ndarray


class Search(Protocol):
    @property
    def zero_index(self) -> int:
        """The index to give a zero that is kept."""

    def nearest(self, values: np.ndarray, columns: Any, /) -> tuple[np.ndarray, np.ndarray]:
        """The indices and centroids for the values `[..., channels]` of one column or several."""


class _KeepingZeros:
    def __init__(self, search: Search, is_zero: np.ndarray) -> None:
        self._search, self._is_zero, self.zero_index = search, is_zero, search.zero_index

    def nearest(self, values: np.ndarray, columns: Any) -> tuple[np.ndarray, np.ndarray]:
        (indices, rounded), is_zero = self._search.nearest(values, columns), self._is_zero[columns]
        return np.where(is_zero, self.zero_index, indices), np.where(is_zero, 0, rounded)


class CentroidSearch:
    """Finds nearest centroids, by a binary search in every channel's codebook at once."""

    zero_index = 0  # Any will do: the centroid of zero is not among these, and is added later.

    def __init__(self, centroids: np.ndarray, groups: np.ndarray) -> None:
        """Takes sorted centroids `[codebooks, k]`, and the codebook that each channel has."""
        k = centroids.shape[1]
        self._bits = (k - 1).bit_length()
        bounds = np.full((len(centroids), 2**self._bits), np.inf, np.float32)
        midpoints = centroids[:, 1:] / 2 + centroids[:, :-1] / 2
        # Repeats of the last centroid only pad a smaller codebook, and must never be chosen.
        bounds[:, : k - 1] = np.where(centroids[:, :-1] < centroids[:, -1:], midpoints, np.inf)
        self._bounds = bounds.ravel()
        self._centroids = np.pad(centroids, [(0, 0), (0, 2**self._bits - k)], "edge").ravel()
        self._starts = groups.astype(np.intp) << self._bits

    def nearest(self, values: np.ndarray, columns: Any = None) -> tuple[np.ndarray, np.ndarray]:
        positions = self._starts
        for bit in reversed(range(self._bits)):
            positions = positions + (values > self._bounds[2**bit - 1 :].take(positions)) * 2**bit
        return positions - self._starts, self._centroids.take(positions)


def _round_block(
    matrix: np.ndarray,
    block: FactoredBlock,
    first_column: int,
    search: Search,
    out_indices: np.ndarray,
    out_targets: np.ndarray,
) -> np.ndarray:
    """Fills the two outputs, and returns the loss of each channel."""
    # Each row holds a column's values until they are rounded, and its errors from then on.
    work, losses = matrix[block.order], np.zeros(matrix.shape[1])
    for start in range(0, len(matrix), _RUN_LENGTH):
        steps = slice(start, start + _RUN_LENGTH)
        columns, run = block.order[steps], work[steps]
        if block.feedback is None:
            targets = run
            indices, rounded = search.nearest(run, first_column + columns)
        else:
            targets = run + block.feedback[steps, :start] @ work[:start]
            indices, rounded = np.empty(run.shape, np.uint8), np.empty_like(run)
            feedback = block.feedback[steps, steps]
            for j in range(len(run)):
                if (first := j - j % _PART_LENGTH) == j:
                    part = slice(j, j + _PART_LENGTH)
                    targets[part] += feedback[part, :j] @ run[:j]
                else:
                    # einsum avoids BLAS, whose threads are slow to synchronize on a busy machine.
                    targets[j] += np.einsum("i,ic->c", feedback[j, first:j], run[first:j])
                indices[j], rounded[j] = search.nearest(targets[j], first_column + columns[j])
                run[j] -= rounded[j]
        out_indices[columns], out_targets[columns] = indices, targets
        losses += np.einsum("i,ic->c", block.costs[columns], np.square(targets - rounded))
    return losses
