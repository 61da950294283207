"""Rounds a matrix a column at a time, and lets later columns make up for the error so far.

This is the method of GPTQ (Frantar et al., 2022), in the form that needs no inverse: with
the Hessian written as `(I + U) D (I + U)^T`, column j is moved by the earlier errors times
`U[:, j]`, and then rounded. That rounding's squared error, times `D[j]`, is its part of the loss.

Matrices here are `[columns, channels]`, so that each step reads contiguous memory.
"""

import dataclasses

import numpy as np

_BLOCK = 64


@dataclasses.dataclass(frozen=True)
class Feedback:
    """A factored Hessian.

    Attributes:
        order: The columns, with those that matter most first.
        carry: `carry[j, i]` is how much of step i's error moves step j, or None if none does.
        pivots: What a unit of squared rounding error costs, by column.
    """

    order: np.ndarray
    carry: np.ndarray | None
    pivots: np.ndarray

    @classmethod
    def of(cls, hessian: np.ndarray) -> "Feedback":
        """Takes a positive definite matrix, or only its diagonal."""
        if hessian.ndim == 1:
            return cls(np.arange(len(hessian)), None, hessian)
        order = np.argsort(-np.diag(hessian), kind="stable")
        backwards = order[::-1]
        lower = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)].astype(np.float64))
        roots, pivots = np.diag(lower), np.empty(len(order))
        pivots[backwards] = roots**2
        return cls(order, np.ascontiguousarray((lower / roots)[::-1, ::-1].T, np.float32), pivots)


class Table:
    """Sorted centroids `[codebooks, k]`, and which codebook each channel has."""

    def __init__(self, centroids: np.ndarray, groups: np.ndarray) -> None:
        k = centroids.shape[1]
        self._bits = (k - 1).bit_length()
        bounds = np.full((len(centroids), 2**self._bits), np.inf, np.float32)
        middles = centroids[:, 1:] / 2 + centroids[:, :-1] / 2
        # A repeat of the last centroid only pads a smaller codebook.
        bounds[:, : k - 1] = np.where(centroids[:, :-1] < centroids[:, -1:], middles, np.inf)
        self._bounds = bounds.ravel()
        self._values = np.pad(centroids, [(0, 0), (0, 2**self._bits - k)], "edge").ravel()
        self._starts = groups.astype(np.intp) << self._bits

    def nearest(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices and centroids for `[..., channels]`."""
        places = self._starts
        for bit in reversed(range(self._bits)):
            places = places + (values > self._bounds[2**bit - 1 :].take(places)) * 2**bit
        return places - self._starts, self._values.take(places)


def scaled(feedbacks: list[Feedback], factors: np.ndarray) -> list[Feedback]:
    """The same loss, for a matrix whose columns are yet to be multiplied by `factors`."""
    results = []
    for feedback, block in zip(feedbacks, _blocks(feedbacks), strict=True):
        own, carry = factors[block], feedback.carry
        if carry is not None:
            carry = carry * own[feedback.order] / own[feedback.order, None]
        results.append(Feedback(feedback.order, carry, feedback.pivots * own**2))
    return results


def rounded(
    matrix: np.ndarray, table: Table, feedbacks: list[Feedback]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the indices, the moved values that were rounded, and each channel's loss.

    `feedbacks` are for the diagonal blocks of the Hessian, in turn.
    """
    indices, moved = np.empty(matrix.shape, np.uint8), np.empty_like(matrix)
    losses = np.zeros(matrix.shape[1])
    for feedback, block in zip(feedbacks, _blocks(feedbacks), strict=True):
        losses += _round_into(indices[block], moved[block], matrix[block], table, feedback)
    return indices, moved, losses


def _blocks(feedbacks: list[Feedback]) -> list[slice]:
    ends = np.cumsum([0, *(len(feedback.order) for feedback in feedbacks)])
    return list(map(slice, ends[:-1], ends[1:]))


def _round_into(
    indices: np.ndarray, moved: np.ndarray, matrix: np.ndarray, table: Table, feedback: Feedback
) -> np.ndarray:
    errors, losses = matrix[feedback.order], np.zeros(matrix.shape[1])
    for start in range(0, len(matrix), _BLOCK):
        block = slice(start, start + _BLOCK)
        columns, own = feedback.order[block], errors[block]
        if feedback.carry is None:
            targets, (chosen, near) = own, table.nearest(own)
        else:
            targets = own + feedback.carry[block, :start] @ errors[:start]
            chosen, near = np.empty(own.shape, np.uint8), np.empty_like(own)
            for j, carry in enumerate(feedback.carry[block, block]):
                # Not BLAS, whose threads take long to meet on a busy machine.
                targets[j] += np.einsum("i,ic->c", carry[:j], own[:j])
                chosen[j], near[j] = table.nearest(targets[j])
                own[j] -= near[j]
        indices[columns], moved[columns] = chosen, targets
        losses += np.einsum("i,ic->c", feedback.pivots[columns], np.square(targets - near))
    return losses
