"""One training step of all the tables, in one call."""

import contextlib
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._collectives.exchange import Exchange
from weightbook.embeddings import _loops
from weightbook.embeddings._storage import transfer
from weightbook.embeddings._table import admission, calls, eviction, expiry, names, strings, threads
from weightbook.embeddings._table.store import Columns
from weightbook.embeddings._table.table import WAITING, Table
from weightbook.embeddings._training.row_updates import RowUpdate
from weightbook.embeddings._training.table_variable import KEY_MASK

# `Table.recent_texts` is emptied when it holds more strings than this, to bound its memory. It is
# not emptied in every step, because other gradients may have been computed and not yet applied.
_MAX_RECENT_TEXTS = 2**18
_COLUMNS = "keys", "gradients", "texts"


@dataclasses.dataclass(frozen=True)
class Step:
    """What does not change from one step to the next.

    A batch has the columns "keys", "gradients" and, if the ids are strings, "texts".

    Attributes:
        optimizer_id: What the tables' `attach_optimizer` was given.
        divisor: Undoes loss scaling, and takes the mean of accumulated gradients.
    """

    update: RowUpdate
    optimizer_id: int
    divisor: float
    clipnorm: float | None
    global_clipnorm: float | None
    clipvalue: float | None

    def run(
        self, tables: list[Table], grads: Sequence[Sequence[tf.IndexedSlices]], numbers: tf.Tensor
    ) -> tf.Tensor:
        """Returns the factor by which `global_clipnorm` has scaled the gradients.

        Args:
            tables: The tables to change.
            grads: For each, the gradient of its variable on each of this worker's replicas.
            numbers: As float64: the learning rate, the step's number, whether to update and not
                only to accumulate, and what other weights add to the square of the global norm.
        """
        inputs = [numbers]
        for table, own in zip(tables, grads, strict=True):
            indices = tf.concat([tf.cast(each.indices, tf.int64) for each in own], 0)
            values = tf.concat([each.values for each in own], 0)
            inputs += [indices, tf.cast(values, table.options.dtype)]
            if table.key_dtype == "string":
                inputs.append(_take_texts(table.recent_texts, indices ^ KEY_MASK))
        call = calls.Call(self._run, tables, inputs, [tf.TensorSpec([], tf.float32)])
        return call.run(tables[0].partition.workers)[0]

    def _run(self, tables: list[Table], numbers: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        learning_rate, step, is_updating, other_squares = numbers.tolist()
        rest, parts = iter(arrays), []
        for table in tables:
            if table.optimizer_ids[-1] != self.optimizer_id:
                raise ValueError(
                    f"Another optimizer has taken {table.name} over. Give a table one optimizer."
                )
            batch = dict(zip(_COLUMNS[: 2 + (table.key_dtype == "string")], rest, strict=False))
            if batch["gradients"].shape != (*batch["keys"].shape, table.options.width):
                raise ValueError(f"The gradient of {table.name} must keep a row for each index.")
            parts.append([batch])
        batches = _summed(parts)
        batches = list(map(_with_real_keys, tables, batches))
        if tables[0].partition.is_split:
            batches = _summed(_send_to_owners(tables, batches))
        if not is_updating:
            for table, batch in zip(tables, batches, strict=True):
                table.accumulated.append(batch)
            return [np.float32(1)]
        if any(table.accumulated for table in tables):
            batches = _summed([[*t.accumulated, x] for t, x in zip(tables, batches, strict=True)])
        factor = self._clip([batch["gradients"] for batch in batches], tables, other_squares)
        with contextlib.ExitStack() as stack:
            for table in sorted(tables, key=operator.attrgetter("id")):
                stack.enter_context(table.lock)
            for table, batch in zip(tables, batches, strict=True):
                if table.options.directory:  # A full disk must change no table.
                    transfer.reserve(table, batch["keys"])
            self.update.apply(
                tables, list(map(_admitted, tables, batches)), learning_rate, int(step)
            )
            for table in tables:
                if table.options.max_age:
                    expiry.expire(table, table.options.max_age)
        eviction.evict(tables)
        return [np.float32(factor)]

    def _clip(self, grads: list[np.ndarray], tables: list[Table], other_squares: float) -> float:
        """Changes the gradients in place."""
        factors = np.ones(len(grads))
        if limit := self.clipnorm or self.global_clipnorm:
            own = [np.square(grad, dtype=np.float64).sum() for grad in grads]
            squares = tables[0].partition.total(np.array(own)) / self.divisor**2
            squares = squares.sum() + other_squares if self.global_clipnorm else squares
            factors *= limit / np.maximum(np.sqrt(squares), limit)
        for grad, factor in zip(grads, (factors / self.divisor).tolist(), strict=True):
            if factor != 1:
                grad *= factor
            if self.clipvalue:
                np.clip(grad, -self.clipvalue, self.clipvalue, grad)
        return float(factors[0])


def _admitted(table: Table, batch: Columns) -> Columns:
    """Counts the step, and gives a row to each key that is to have one.

    Returns the batch of those keys, with one more column for the "places" of their rows.
    """

    def new_columns(positions: np.ndarray, keys: np.ndarray) -> Columns:
        given: Columns = {
            name: batch[name][positions] for name in ("texts", "usage") if name in batch
        }
        return {"values": table.initial.rows(keys), **given}

    table.step, table.accumulated = table.step + 1, []
    if WAITING in table.stores:
        batch = admission.admit(table, batch)
    table.log_change(batch["keys"])
    places = table.rows.find_or_add(batch["keys"], new_columns)
    if "usage" in table.rows.columns:
        admission.record_use(table.rows, places, table.step)
    return batch | {"places": places}


def _take_texts(recent: Any, keys: tf.Tensor) -> tf.Tensor:
    texts = recent.lookup(keys)
    tf.cond(recent.size() > _MAX_RECENT_TEXTS, lambda: recent.remove(recent.export()[0]), tf.no_op)
    return texts


def _with_real_keys(table: Table, batch: Columns) -> Columns:
    """Takes a batch whose "keys" are still the indices of a gradient."""
    indices, padding = batch["keys"], table.options.padding_key
    batch["keys"] = indices ^ KEY_MASK
    if padding is None and np.count_nonzero(indices) == len(indices):
        return batch
    # The branch of a tf.cond that did not run gives zeros at the index 0.
    is_real = (indices != 0) | batch["gradients"].any(1)
    is_real &= True if padding is None else batch["keys"] != padding
    return {name: values[is_real] for name, values in batch.items()}


def _summed(parts: list[list[Columns]]) -> list[Columns]:
    """For each table, one batch with the distinct keys of its parts, and their summed gradients."""
    batches, jobs = [], []
    for batch, *others in parts:
        if others:
            batch = {name: np.concatenate([x[name] for x in (batch, *others)]) for name in batch}
        grads, firsts = batch["gradients"], np.empty(len(batch["keys"]) + 1, np.int64)
        jobs.append((grads, batch["keys"], np.empty_like(grads), firsts))
        batches.append({name: x for name, x in batch.items() if name != "gradients"})
    threads.run(_loops.index.sum_by_key, jobs)
    for batch, (_, _, sums, firsts) in zip(batches, jobs, strict=True):
        firsts = firsts[: firsts[-1]]
        batch |= {name: x[firsts] for name, x in batch.items()} | {"gradients": sums[: len(firsts)]}
    return batches


def _send_to_owners(tables: list[Table], batches: list[Columns]) -> list[list[Columns]]:
    """For each table, the batch that each worker has for this one's keys."""
    messages: list[Any] = []
    for table, batch in zip(tables, batches, strict=True):
        order, parts = table.partition.by_owner(batch["keys"])
        keys, grads = batch["keys"][order], batch["gradients"].take(order, 0)
        messages += [[keys[part] for part in parts], [grads[part] for part in parts]]
        if "texts" in batch:
            messages += zip(*(strings.join(batch["texts"][order[x]]) for x in parts), strict=True)
    label, sizes = f"a step of {tables[0].given_name}", names.description(tables)
    arrived = iter(Exchange(tables[0].partition.world, label, sizes, messages).send())
    results = []
    for table, batch in zip(tables, batches, strict=True):
        dtype, width = table.options.dtype, table.options.width
        own = [
            {"keys": keys.view(np.int64), "gradients": grads.view(dtype).reshape(-1, width)}
            for keys, grads in zip(next(arrived), next(arrived), strict=True)
        ]
        if "texts" in batch:
            for each, data, lengths in zip(own, next(arrived), next(arrived), strict=True):
                each["texts"] = strings.split(data, lengths.view(np.int64))
        results.append(own)
    return results
