"""Keeps the highest scores of a search."""

from numpy import ndarray

from weightbook.embeddings._loops.compiling import loop


@loop
def keep_best(best: ndarray, rows: ndarray, scores: ndarray, start: int) -> None:
    """Takes each query's scores for the rows from `start` on.

    A query's row of `best` is a heap, with the lowest score first, and `rows` has their numbers.
    """
    k = best.shape[1]
    for query in range(len(scores)):
        lowest = best[query, 0]
        for i in range(scores.shape[1]):
            score = scores[query, i]
            if score > lowest:
                place, child = 0, 1
                while child < k:
                    if child + 1 < k and best[query, child + 1] < best[query, child]:
                        child += 1
                    if best[query, child] >= score:
                        break
                    best[query, place], rows[query, place] = best[query, child], rows[query, child]
                    place, child = child, 2 * child + 1
                best[query, place], rows[query, place] = score, start + i
                lowest = best[query, 0]
