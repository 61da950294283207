"""Prunes a matrix, and moves the values that are left to make up for those that are gone.

The loss is that of SparseGPT (Frantar and Alistarh, 2023), and of `compensation`. It is minimized
by ADMM (Boža, 2024), which lets every column make up for every other, and not only later ones.
"""

import numpy as np

from weightbook._model import Weight
from weightbook.compression._measure.calibration import Curvature
from weightbook.compression._solve import matrix

# A share of zeros, or so many zeros in each run of so many values.
Sparsity = float | tuple[int, int]

# The zeros are added over the first steps, and the others settle the values that are left.
_PRUNING_STEPS, _STEPS = 15, 25
# Importances are raised to this power, as the data overrates the channels that it happens to use.
_FLATTENING = 0.6


def prune(weight: Weight, curvature: Curvature, sparsity: Sparsity) -> tuple[np.ndarray, float]:
    """The weight's pruned values, and what they add to the loss. Its zeros stay zero."""
    # In these units the Hessian's diagonal is 1, so a value's size is what dropping it would cost.
    ends = np.cumsum([len(block) for block in curvature.blocks])
    diagonal = np.concatenate([b if b.ndim == 1 else np.diag(b) for b in curvature.blocks])
    units = np.sqrt(diagonal / diagonal.max()).astype(np.float32)[:, None]
    hessians = [
        (columns, block / diagonal.max() / units[columns] / units[columns].T)
        for block, end in zip(curvature.blocks, ends, strict=True)
        if block.ndim == 2 and (columns := slice(end - len(block), end))
    ]
    inverses = [(c, np.linalg.inv(h + np.eye(len(h))).astype(np.float32)) for c, h in hessians]
    costs = (curvature.importance / curvature.importance.max()) ** (_FLATTENING / 2)

    original = matrix.read(weight) * units
    costs = np.where(original == 0, 0, costs.astype(np.float32))
    pruned, dropped = original, np.zeros_like(original)
    steps, pruning_steps = (_STEPS, _PRUNING_STEPS) if inverses else (1, 1)
    for step in range(1, steps + 1):
        # The values of least loss near `pruned - dropped`. A diagonal Hessian would halve the way.
        pull = pruned - dropped - original
        moved = original + pull / 2
        for columns, inverse in inverses:
            moved[columns] = original[columns] + inverse @ pull[columns]
        moved += dropped
        if step <= pruning_steps:
            progress = 1 - (1 - step / pruning_steps) ** 3
            kept = _kept(np.abs(moved) * costs, weight, sparsity, progress) & (original != 0)
        pruned = np.where(kept, moved, 0)
        dropped = moved - pruned

    errors = pruned - original
    weighted = errors.copy()
    for columns, hessian in hessians:
        weighted[columns] = hessian.astype(np.float32) @ errors[columns]
    loss = diagonal.max() * np.einsum("ic,ic->c", errors, weighted) @ curvature.importance
    values = pruned / units if inverses else np.where(kept, matrix.read(weight), 0)
    if weight.variable.constraint is not None:  # Keeps a bound such as NonNeg.
        values = np.where(kept, values.clip((original / units).min(), (original / units).max()), 0)
    shaped = matrix.in_shape(values, weight.shape, weight)
    return shaped.astype(weight.variable.dtype), float(loss)


def _kept(scores: np.ndarray, weight: Weight, sparsity: Sparsity, progress: float) -> np.ndarray:
    """Drops the lowest scores, up to this `progress` of all that are to go."""
    if isinstance(sparsity, tuple):
        may_go = _lowest_in_runs(scores, weight, *sparsity)
        scores, count = np.where(may_go, scores, np.inf), int(may_go.sum())
    else:
        count = min(round(sparsity * scores.size), scores.size - 1)
    kept = np.ones(scores.size, bool)
    if count := round(progress * count):
        kept[np.argpartition(scores.ravel(), count - 1)[:count]] = False
    return kept.reshape(scores.shape)


def _lowest_in_runs(scores: np.ndarray, weight: Weight, zeros: int, length: int) -> np.ndarray:
    """The runs are along the weight's inputs, which vary fastest among the matrix's columns."""
    size = weight.variable.shape[weight.input_axis]
    padded = np.pad(
        scores.reshape(-1, size, scores.shape[1]),
        [(0, 0), (0, -size % length), (0, 0)],
        constant_values=-1,
    )
    ranks = padded.reshape(-1, length, scores.shape[1]).argsort(1).argsort(1)
    return (ranks < zeros).reshape(padded.shape)[:, :size].reshape(scores.shape)
