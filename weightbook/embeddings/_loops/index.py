"""A hash table from keys to row numbers, with linear probing.

It is an int64 matrix whose length is a power of two, and which is never full. Each of its entries
is a key and 1 + its row. An entry of zeros is free.
"""

import numpy as np
from numpy import ndarray, uint64

from weightbook.embeddings._loops.compiling import AHEAD, inline, loop, prefetch_row
from weightbook.embeddings._loops.jobs import job_loop

# Without a salt, the keys of one shard would all start from a few of the entries.
_SALT = uint64(2)


@inline
def splitmix64(key: int, salt: uint64) -> uint64:
    """The same as `hashing.splitmix64`."""
    x = uint64(key) + salt + uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return x ^ (x >> uint64(31))


@loop
def hashes(keys: ndarray, salt: int) -> ndarray:
    result = np.empty(len(keys), uint64)
    for i in range(len(keys)):
        result[i] = splitmix64(keys[i], uint64(salt))
    return result


@loop
def by_owner(keys: ndarray, shards: int, workers: int) -> tuple[ndarray, ndarray]:
    """The order that sorts the keys by their workers, and where each worker's start and end."""
    owners, bounds = np.empty(len(keys), np.int64), np.zeros(workers + 2, np.int64)
    for i in range(len(keys)):
        shard = (splitmix64(keys[i], uint64(0)) >> uint64(1)) % uint64(shards)
        owners[i] = shard % uint64(workers)
        bounds[owners[i] + 2] += 1
    for worker in range(workers):
        bounds[worker + 2] += bounds[worker + 1]
    order = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        order[bounds[owners[i] + 1]] = i
        bounds[owners[i] + 1] += 1
    return order, bounds[:-1]


@inline
def _home(index: ndarray, key: int) -> int:
    return int(np.int64(splitmix64(key, _SALT)) & (len(index) - 1))


@inline
def _place(index: ndarray, key: int) -> int:
    """The key's entry or, if it has none, the free one where it belongs."""
    place = _home(index, key)
    while index[place, 1] and index[place, 0] != key:
        place = (place + 1) & (len(index) - 1)
    return place


@inline
def _place_in_turn(index: ndarray, keys: ndarray, i: int) -> int:
    if i + AHEAD < len(keys):
        prefetch_row(index, _home(index, keys[i + AHEAD]))
    return _place(index, keys[i])


@loop
def find(index: ndarray, keys: ndarray) -> ndarray:
    """The row of each key, or -1."""
    rows, mask = np.empty(len(keys), np.int64), uint64(len(index) - 1)
    for i in range(len(keys)):
        rows[i] = _home(index, keys[i])
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            prefetch_row(index, rows[i + AHEAD])
        place = uint64(rows[i])
        while (index[place, 1] != 0) & (index[place, 0] != keys[i]):
            place = (place + uint64(1)) & mask
        rows[i] = index[place, 1] - 1
    return rows


@loop
def find_or_number(index: ndarray, keys: ndarray, size: int) -> tuple[ndarray, ndarray]:
    """The row of each key, with those from `size` on for the missing ones, and their positions."""
    rows, positions, count = find(index, keys), np.empty(len(keys) + 1, np.int64), 0
    for i in range(len(keys)):
        is_new, positions[count] = rows[i] < 0, i
        rows[i] = size + count if is_new else rows[i]
        count += is_new
    return rows, positions[:count]


@loop
def insert(index: ndarray, keys: ndarray, rows: ndarray) -> None:
    for i in range(len(keys)):
        place = _place_in_turn(index, keys, i)
        index[place, 0], index[place, 1] = keys[i], rows[i] + 1


@loop
def erase(index: ndarray, keys: ndarray) -> None:
    """Moves later entries back into each gap, so that no search has to pass a removed key."""
    mask = len(index) - 1
    for i in range(len(keys)):
        gap = _place_in_turn(index, keys, i)
        place = (gap + 1) & mask
        while index[gap, 1] and index[place, 1]:
            if (place - _home(index, index[place, 0])) & mask >= (place - gap) & mask:
                index[gap, 0], index[gap, 1] = index[place, 0], index[place, 1]
                gap = place
            place = (place + 1) & mask
        index[gap, 1] = 0


@loop
def unique(keys: ndarray) -> tuple[ndarray, ndarray]:
    """Where each distinct key first occurs, and which of those each of `keys` is."""
    # This index holds only 1 + the number of a key, so that it stays in the nearest cache.
    mask = 1
    while mask < 4 * len(keys):
        mask = 2 * mask + 1
    seen, distinct = np.zeros(mask + 1, np.uint32), np.empty(len(keys) + 1, np.int64)
    firsts, numbers, count = np.empty(len(keys) + 1, np.int64), np.empty(len(keys), np.int64), 0
    for i in range(len(keys)):
        place = splitmix64(keys[i], _SALT) & uint64(mask)
        distinct[0] = keys[i]  # So a free entry ends the search too, with no further branch.
        while distinct[seen[place]] != keys[i]:
            place = (place + uint64(1)) & uint64(mask)
        is_new, firsts[count] = seen[place] == 0, i
        count += is_new
        number = seen[place] = seen[place] + count * is_new
        distinct[uint64(number)], numbers[i] = keys[i], number - 1
    return firsts[:count], numbers


@job_loop
def sum_by_key(rows: ndarray, keys: ndarray, sums: ndarray, firsts: ndarray) -> None:
    """Writes each distinct key's sum and where it first occurs, and last of all their count."""
    found, numbers = unique(keys)
    for i in range(len(found)):
        firsts[i] = found[i]
    firsts[-1] = len(found)
    sums.reshape(-1)[: len(found) * rows.shape[1]] = 0
    for i in range(len(keys)):
        number = uint64(numbers[i])
        for j in range(rows.shape[1]):
            sums[number, j] += rows[i, j]
