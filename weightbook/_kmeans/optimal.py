"""Optimal k-means in one dimension, for many rows at once.

Clusters of sorted values are intervals, so a solution is a list of their borders, or cuts,
`0 = c[0] <= ... <= c[k] = n`. Dynamic programming finds the best one, but over
all positions it costs k n log n. Here cut m may only move between its current
neighbours c[m - 1] and c[m + 1], which costs n log n, and that step is repeated.

A solution `c` that this step cannot improve is the global optimum. An interval's
squared error obeys the quadrangle inequality, so for a better solution `b`,
which may be taken to lie on one side of `c` (say above),

    p[m] = min(b[m], c[m + 1])    and    q[m] = max(b[m - 1], c[m])

together cost no more than `b` and `c`. The step could reach `p`, so `p` is no
better than `c`; then `q` is as good as `b`, and one cluster closer to `c`.
Repeating this ends at a better solution that the step could reach.

The first steps try only a grid of positions, and long rows stop there. A very long row is first
shortened to the means of short runs of its values.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# The longest row that is solved exactly. An exact step costs n log n, and a grid step does not grow
# with n, yet comes within 0.1% of the least error (the tests of the initializers check that).
MAX_EXACT_SIZE = 200_000

# Positions tried in each cluster by the first steps, which need only come near the optimum.
_COARSE_GRID = 12
# Positions tried by the last steps on a row that is too long for exact ones.
_FINE_GRID = 64
# `_narrowed` takes about k^2 rounds, which pays only for few clusters with many members each.
_MAX_NARROWED_CLUSTERS, _MIN_NARROWED_MEMBERS = 32, 2**10
# Values solved at once. It bounds the temporaries, which take several float64s for each.
_BATCH_SIZE = 2**18
# A very long row becomes at least so many runs, and so many for each cluster, of so many values.
_MIN_RUNS, _RUNS_PER_CLUSTER, _MIN_RUN_LENGTH = MAX_EXACT_SIZE + 1, 2**8, 8


def optimal_centroids(
    rows: np.ndarray, lengths: np.ndarray, k: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Finds the k centroids of least squared error for each row.

    Args:
        rows: Shape `[rows, n]`. The first `lengths[r]` values of row r count, and are sorted.
        lengths: Shape `[rows]`, each at least 1.
        k: The number of centroids.
        weights: How many times each value counts, in the shape of `rows`. Each is at least 1.

    Returns:
        Sorted float64 centroids, `[rows, k]`.
    """
    step = max(1, _BATCH_SIZE // rows.shape[1])
    batches = (slice(start, start + step) for start in range(0, len(rows), step))

    def solve(part: slice) -> np.ndarray:
        run = lengths[part.start] // max(_MIN_RUNS, _RUNS_PER_CLUSTER * k)
        if weights is None and run >= _MIN_RUN_LENGTH:  # A row this long is a batch by itself.
            means, sizes = _in_runs(rows[part.start, : lengths[part.start]], run)
            return _Rows(means[None], np.array([len(means)]), k, sizes[None]).solve()
        counts = None if weights is None else weights[part]
        return _Rows(rows[part], lengths[part], k, counts).solve()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return np.concatenate(list(pool.map(solve, batches)))


def _in_runs(row: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The means and sizes of runs of sorted values.

    The widest runs hold the outliers and the gaps between clusters, so their values stay apart.
    """
    starts = np.arange(0, len(row), length)
    widths = np.diff(row[starts], append=row[-1])
    widest = starts[np.argsort(widths)[-len(starts) // 64 :]]
    starts = np.union1d(starts, np.minimum(widest[:, None] + np.arange(length), len(row) - 1))
    sizes = np.diff(starts, append=len(row))
    return np.add.reduceat(row, starts, dtype=np.float64) / sizes, sizes


class _Rows:
    """Running sums over sorted rows.

    A cut is a position in the flattened `[rows, n + 1]` arrays, so that one NumPy
    call serves every row.
    """

    def __init__(
        self, rows: np.ndarray, lengths: np.ndarray, k: int, weights: np.ndarray | None
    ) -> None:
        count, n = rows.shape
        self.k = k
        self.start = np.arange(count) * (n + 1)
        self.end = self.start + lengths
        # Fill the unused end of each row with its last value, so that it stays sorted.
        values = np.empty((count, n + 1), rows.dtype)
        values[:] = rows[np.arange(count), lengths - 1, None]
        np.copyto(values[:, :n], rows, where=np.arange(n) < lengths[:, None])
        self.values = values.ravel()

        # Optimal clusters span about equal amounts of density^(1/3), which this accumulates.
        gaps = np.square(np.cbrt(np.diff(values, prepend=values[:, :1])), dtype=np.float64)
        # One gap can hold only one cut, however wide it is. Capping it lowers the sum, so repeat.
        for _ in range(4):
            if (gaps <= (cap := gaps.sum(axis=1, keepdims=True) / k)).all():
                break
            np.minimum(gaps, cap, out=gaps)
        self.spread = np.cumsum(gaps)
        del gaps

        # Sums run outwards from the median, so that an outlier costs the others no precision.
        self.median = values[np.arange(count), lengths // 2, None].astype(np.float64)
        self.sums = _sums_from_median(values[:, :n], self.median, 1, weights)
        self.squares = _sums_from_median(values[:, :n], self.median, 2, weights)
        self.counts = None
        if weights is not None:
            self.counts = np.pad(np.cumsum(weights, 1, np.float64), [(0, 0), (1, 0)]).ravel()

    def solve(self) -> np.ndarray:
        """Starts from cuts at equal spread, and improves them on finer and finer grids."""
        k = self.k
        cuts = np.column_stack([self._divide(self.start, self.end, k), self.end])
        lengths = self.end - self.start
        self._descend(cuts, lengths > 2 * _COARSE_GRID * k, _COARSE_GRID, 1e-4)
        self._descend(cuts, lengths > MAX_EXACT_SIZE, _FINE_GRID, 1e-5)
        self._descend(cuts, lengths <= MAX_EXACT_SIZE, None, 1e-13)
        return self._means(cuts, np.arange(len(cuts)))

    def _descend(
        self, cuts: np.ndarray, chosen: np.ndarray, grid: int | None, tolerance: float
    ) -> None:
        """Improves the chosen rows in place, until a step gains less than `tolerance`."""
        active = np.flatnonzero(chosen)
        while active.size:
            old = cuts[active]
            if grid is None:
                new = self._exact_step(old, active)
            else:
                new = self._lloyd_step(self._grid_step(old, grid), active)
            before, after = self._total_error(old), self._total_error(new)
            cuts[active] = np.where((after < before)[:, None], new, old)
            active = active[before - after > tolerance * np.abs(before)]

    def _divide(self, first: np.ndarray, end: np.ndarray, parts: int) -> np.ndarray:
        """The starts of `parts` pieces of equal spread in each interval, on a new last axis."""
        low, high = self.spread[first, None], self.spread[np.maximum(end - 1, first), None]
        positions = np.searchsorted(self.spread, low + (high - low) * np.arange(parts) / parts)
        return np.clip(positions, first[..., None], end[..., None])

    def _size(self, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """What a cluster's sum is divided by, which is 1 for an empty one."""
        sizes = end - first if self.counts is None else self.counts[end] - self.counts[first]
        return np.maximum(sizes, 1)

    def _error(self, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The squared error of the cluster that holds the values from `first` up to `end`."""
        total = self.sums[end] - self.sums[first]
        return self.squares[end] - self.squares[first] - total**2 / self._size(first, end)

    def _total_error(self, cuts: np.ndarray) -> np.ndarray:
        return self._error(cuts[:, :-1], cuts[:, 1:]).sum(axis=1)

    def _means(self, cuts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        first, end = cuts[:, :-1], cuts[:, 1:]
        means = (self.sums[end] - self.sums[first]) / self._size(first, end)
        # Clipping makes a cluster of equal values exact, and puts an empty one in order.
        last = np.maximum(end - 1, first)
        return np.clip(means + self.median[rows], self.values[first], self.values[last])

    def _lloyd_step(self, cuts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Moves each cut to the midpoint of its centroids, which a grid may have missed."""
        means = self._means(cuts, rows)
        midpoints = (means[:, :-1] + means[:, 1:]) / 2
        low, high = cuts[:, :-2], cuts[:, 2:]
        while (open_ := low < high).any():
            middle = (low + high) // 2
            up = open_ & (self.values[middle] <= midpoints)
            low, high = np.where(up, middle + 1, low), np.where(up, high, middle)
        return np.column_stack([cuts[:, 0], low, cuts[:, -1]])

    def _grid_step(self, cuts: np.ndarray, grid: int) -> np.ndarray:
        """The best cuts when each may move to `grid` positions in either cluster beside it."""
        k = cuts.shape[1] - 1
        inside = self._divide(cuts[:, :-1], cuts[:, 1:], grid)
        options = [cuts[:, :1]]
        for m in range(1, k):
            options.append(np.hstack([inside[:, m - 1], inside[:, m], cuts[:, m + 1, None]]))
        options.append(cuts[:, -1:])

        least = np.zeros((len(cuts), 1))
        choices = []
        for m in range(k):
            first, end = options[m][:, None, :], options[m + 1][:, :, None]
            totals = np.where(first <= end, self._error(first, end), np.inf) + least[:, None, :]
            choices.append(totals.argmin(axis=2))
            least = totals.min(axis=2)

        best, rows = cuts.copy(), np.arange(len(cuts))
        choice = np.zeros_like(rows)
        for m in range(k - 1, 0, -1):
            choice = choices[m][rows, choice]
            best[:, m] = options[m][rows, choice]
        return best

    def _exact_step(self, cuts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The best cuts when each may move anywhere between its neighbours."""
        k = cuts.shape[1] - 1
        low = np.hstack([cuts[:, :1], cuts[:, :-2], cuts[:, -1:]])
        high = np.hstack([cuts[:, :1], cuts[:, 2:], cuts[:, -1:]])
        if k <= _MAX_NARROWED_CLUSTERS and np.diff(cuts).mean() >= _MIN_NARROWED_MEMBERS:
            low, high = self._narrowed(low, high, rows)
        # least[m % 2, i] is the least error of m clusters that end at i, minus squares[i].
        least = np.empty((2, len(self.sums)))
        least[0, cuts[:, 0]] = -self.squares[cuts[:, 0]]
        choices = []
        for m in range(1, k + 1):
            ranges = low[:, m], high[:, m], low[:, m - 1], high[:, m - 1]
            choices.append(self._add_cluster(least[(m - 1) % 2], least[m % 2], *ranges))

        best = cuts.copy()
        for m in range(k, 1, -1):
            starts, shift = choices[m - 1]
            best[:, m - 1] = starts[best[:, m] + shift]
        return best

    def _narrowed(self, low: np.ndarray, high: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Tighter bounds on the best cuts between `low` and `high`.

        Each of those cuts is at the midpoint of its two centroids, or else at a bound. Higher cuts
        have higher midpoints, so the midpoints of an upper bound are an upper bound too.
        """
        bounds, k = np.stack([low, high], 1), low.shape[1] - 1
        starts, both = self.start[rows], np.repeat(rows, 2)
        values = [self.values[start:end] for start, end in zip(starts, self.end[rows], strict=True)]
        for _ in range(k * k):
            means = self._means(bounds.reshape(-1, k + 1), both).reshape(-1, 2, k)
            midpoints = ((means[..., :-1] + means[..., 1:]) / 2).astype(self.values.dtype)
            # Rounding outwards keeps the values that tie between the bounds.
            midpoints = np.nextafter(midpoints, np.array([[-np.inf], [np.inf]], midpoints.dtype))
            found = np.stack(list(map(np.searchsorted, values, midpoints))) + starts[:, None, None]
            inner = bounds[..., 1:-1]
            inner[:] = np.minimum(np.maximum(found, inner[:, :1]), inner[:, 1:])
        return np.sort(bounds, 1).swapaxes(0, 1)

    def _add_cluster(
        self,
        before: np.ndarray,
        after: np.ndarray,
        end_low: np.ndarray,
        end_high: np.ndarray,
        first_low: np.ndarray,
        first_high: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills `after` by finding the best start of one more cluster, for each of its ends.

        The best start never falls as the end rises. So each round solves the middle
        end of every open range, which splits the starts between the two halves.

        Returns:
            `starts` and `shift`: the best start for end i of row r is `starts[i + shift[r]]`.
        """
        widths = end_high - end_low + 1
        row_shift = shift = np.cumsum(widths) - widths - end_low
        starts = np.empty(widths.sum(), np.intp)
        while end_low.size:
            end = (end_low + end_high) // 2
            counts = np.minimum(first_high, end) - first_low + 1
            offsets = np.cumsum(counts) - counts
            owner = np.repeat(np.arange(end.size), counts)
            first = np.arange(owner.size) + (first_low - offsets)[owner]
            total = self.sums[end][owner] - self.sums[first]
            errors = before[first] - total * total / self._size(first, end[owner])
            least = np.minimum.reduceat(errors, offsets)
            winners = np.flatnonzero(errors == least[owner])
            best = first[winners[np.searchsorted(winners, offsets)]]
            after[end], starts[end + shift] = least, best

            left, right = end_low < end, end < end_high
            end_low = np.concatenate([end_low[left], end[right] + 1])
            end_high = np.concatenate([end[left] - 1, end_high[right]])
            first_low = np.concatenate([first_low[left], best[right]])
            first_high = np.concatenate([best[left], first_high[right]])
            shift = np.concatenate([shift[left], shift[right]])
        return starts, row_shift


def _sums_from_median(
    values: np.ndarray, median: np.ndarray, power: int, weights: np.ndarray | None
) -> np.ndarray:
    """Flat prefix sums of `(values - median) ** power`, zero where a row reaches its median."""
    count, n = values.shape
    sums = np.zeros((count, n + 1))
    # In blocks, as the temporaries of one long row would be ten times the size of its weight.
    blocks = [slice(start, start + _BATCH_SIZE) for start in range(0, n, _BATCH_SIZE)]

    def terms(side: np.ufunc, block: slice) -> np.ndarray:
        powers = side(values[:, block] - median, 0) ** power
        return powers if weights is None else powers * weights[:, block]

    total = np.zeros((count, 1))
    for block in (block for block in blocks if (values[:, block][:, -1:] > median).any()):
        above = total + np.cumsum(terms(np.maximum, block), axis=1)
        sums[:, 1:][:, block], total = above, above[:, -1:]
    total = np.zeros((count, 1))
    for block in (block for block in blocks[::-1] if (values[:, block][:, :1] < median).any()):
        below = total + np.cumsum(terms(np.minimum, block)[:, ::-1], axis=1)[:, ::-1]
        sums[:, :-1][:, block] -= below
        total = below[:, :1]
    return sums.ravel()
