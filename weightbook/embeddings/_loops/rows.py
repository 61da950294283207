"""Reads rows, draws the initial ones, and rounds them to half floats."""

import numpy as np
from numpy import ndarray, uint64

from weightbook.embeddings._loops.compiling import AHEAD, inline, loop, prefetch_row
from weightbook.embeddings._loops.index import find, splitmix64
from weightbook.embeddings._loops.jobs import job_loop
from weightbook.embeddings._table.initial_rows import MIX_FACTOR, NORMAL_BITS, UNIFORM_BITS


@inline
def _draw(hashed: uint64, factor: uint64, bits: int) -> np.int32:
    """The same as `initial_rows._draws`, for one value."""
    x = hashed * factor
    return np.int32(((x ^ (x >> uint64(32))) * uint64(MIX_FACTOR)) >> uint64(64 - bits))


@inline
def _fill(out: ndarray, i: int, hashed: uint64, factors: ndarray, numbers: ndarray) -> None:
    if len(numbers) == 2:
        offset, unit = numbers[0], numbers[1]
        for j in range(len(factors)):
            out[i, j] = np.float32(_draw(hashed, factors[j], UNIFORM_BITS)) * unit + offset
    else:
        for j in range(len(factors)):
            out[i, j] = numbers[_draw(hashed, factors[j], NORMAL_BITS)]


@loop
def initial(out: ndarray, keys: ndarray, salt: ndarray, factors: ndarray, numbers: ndarray) -> None:
    """Writes each key's initial row. The last three arguments are those of `Initial`."""
    for i in range(len(keys)):
        _fill(out, i, splitmix64(keys[i], uint64(salt[0])), factors, numbers)


@job_loop
def look_up(
    out: ndarray,
    keys: ndarray,
    index: ndarray,
    values: ndarray,
    salt: ndarray,
    factors: ndarray,
    numbers: ndarray,
    halves: ndarray,
) -> None:
    """Writes each key's row, or its initial one. It stays in bounds while the table changes.

    Half floats come as their bits, and `halves` then has the value of each pattern.
    """
    rows = find(index, keys)
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            prefetch_row(values, rows[i + AHEAD])
        row = uint64(rows[i])
        if row >= uint64(len(values)):
            _fill(out, i, splitmix64(keys[i], uint64(salt[0])), factors, numbers)
        else:
            for j in range(out.shape[1]):
                value = values[row, j]
                out[i, j] = halves[np.uint16(value)] if len(halves) else value


@loop
def round_at_random(
    rows: ndarray, hashes: ndarray, factors: ndarray, epsilon: float, least: float
) -> None:
    """Rounds float32 up or down, in proportion, to a type with this epsilon and least spacing."""
    for i in range(len(rows)):
        for j in range(len(factors)):
            exponent = np.float32(rows[i, j]).view(np.int32) & 0x7F800000
            spacing = max(np.int32(exponent).view(np.float32) * epsilon, least)
            steps = rows[i, j] / spacing
            noise = _draw(hashes[i], factors[j], UNIFORM_BITS) / 2**UNIFORM_BITS
            rows[i, j] = (np.floor(steps) + (noise < steps - np.floor(steps))) * spacing
