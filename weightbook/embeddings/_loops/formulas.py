"""The formulas of the optimizers, for some rows of a table.

Each takes the gradients, the number of each one's row, a vector of the weight decay, the learning
rate and its own settings, and then the values and the slots. An optional slot comes after the
others. `row_updates` has the names of the slots and the settings.
"""

import numpy as np
from numpy import ndarray

from weightbook.embeddings._loops.compiling import AHEAD, inline, prefetch_row
from weightbook.embeddings._loops.jobs import job_loop


@inline
def _decayed_row(columns: tuple[ndarray, ...], rows: ndarray, i: int, decay: float) -> np.uint64:
    """The number of the ith row, whose weight decay has been applied."""
    if i + AHEAD < len(rows):
        for column in columns:
            prefetch_row(column, rows[i + AHEAD])
    values, row = columns[0], np.uint64(rows[i])
    if decay:
        for j in range(values.shape[1]):
            values[row, j] -= values[row, j] * decay
    return row


@job_loop
def sgd(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    (values, momenta), (decay, lr, momentum, nesterov) = (columns[0], columns[-1]), settings
    for i in range(len(rows)):
        row = _decayed_row(columns, rows, i, decay)
        for j in range(grads.shape[1]):
            change = grads[i, j] * -lr
            if len(columns) > 1:
                moved = momenta[row, j] = momenta[row, j] * momentum + change
                change = moved * momentum + change if nesterov else moved
            values[row, j] += change


@job_loop
def adagrad(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    (values, sums), (decay, lr, epsilon) = columns, settings
    for i in range(len(rows)):
        row = _decayed_row(columns, rows, i, decay)
        for j in range(grads.shape[1]):
            grad = grads[i, j]
            total = sums[row, j] = sums[row, j] + grad * grad
            values[row, j] -= lr * grad / np.sqrt(total + epsilon)


@job_loop
def rowwise_adagrad(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    (values, sums), (decay, lr, epsilon) = columns, settings
    for i in range(len(rows)):
        row, squares = _decayed_row(columns, rows, i, decay), grads.dtype.type(0)
        for j in range(grads.shape[1]):
            squares += grads[i, j] * grads[i, j]
        sums[row, 0] += squares / grads.shape[1]
        rate = lr / np.sqrt(sums[row, 0] + epsilon)
        for j in range(grads.shape[1]):
            values[row, j] -= rate * grads[i, j]


@job_loop
def rmsprop(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    decay, lr, rho, weight_of_new, centered, momentum, epsilon = settings
    values, velocities, averages = columns[0], columns[1], columns[-1]
    momenta = columns[-2] if centered else columns[-1]
    for i in range(len(rows)):
        row = _decayed_row(columns, rows, i, decay)
        for j in range(grads.shape[1]):
            grad = grads[i, j]
            variance = velocities[row, j] = rho * velocities[row, j] + weight_of_new * (grad * grad)
            if len(columns) > 2 and centered:
                average = averages[row, j] = rho * averages[row, j] + weight_of_new * grad
                variance -= average * average
            change = lr * grad / np.sqrt(variance + epsilon)
            if len(columns) > 2 and momentum > 0:
                change = momenta[row, j] = momentum * momenta[row, j] + change
            values[row, j] -= change


@job_loop
def adam(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    decay, lr, weight_1, weight_2, epsilon = settings
    values, momenta, velocities, highest = columns[0], columns[1], columns[2], columns[-1]
    for i in range(len(rows)):
        row = _decayed_row(columns, rows, i, decay)
        for j in range(grads.shape[1]):
            grad, momentum, velocity = grads[i, j], momenta[row, j], velocities[row, j]
            momentum = momenta[row, j] = momentum + (grad - momentum) * weight_1
            velocity = velocities[row, j] = velocity + (grad * grad - velocity) * weight_2
            if len(columns) > 3:
                velocity = highest[row, j] = max(highest[row, j], velocity)
            values[row, j] -= momentum * lr / (np.sqrt(velocity) + epsilon)


@job_loop
def ftrl(grads: ndarray, rows: ndarray, settings: ndarray, *columns: ndarray) -> None:
    (values, sums, linears), (decay, lr, power, beta, l1, twice_l2, shrinkage) = columns, settings
    for i in range(len(rows)):
        row = _decayed_row(columns, rows, i, decay)
        for j in range(grads.shape[1]):
            grad, value, before = grads[i, j], values[row, j], sums[row, j]
            after = sums[row, j] = before + grad * grad
            if power == 0.5:  # The default, for which a root is many times faster.
                before, after = np.sqrt(before), np.sqrt(after)
            else:
                before, after = before**power, after**power
            linears[row, j] += grad + shrinkage * value - (after - before) / lr * value
            linear = linears[row, j]
            values[row, j] = (min(max(linear, -l1), l1) - linear) / ((after + beta) / lr + twice_l2)
