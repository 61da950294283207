"""One training step of all the tables, in one call."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook import distribute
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


@dataclasses.dataclass(frozen=True)
class Step:
    """What does not change from one step to the next.

    A batch has the columns "keys", "gradients" and, if the ids are strings, "texts".

    Attributes:
        optimizer_ids: What each table's `attach_optimizer` returned.
        divisor: Undoes loss scaling, and takes the mean of accumulated gradients.
    """

    update: RowUpdate
    optimizer_ids: list[int]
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
            inputs += [indices, tf.concat([each.values for each in own], 0)]
            if table.key_dtype == "string":
                inputs.append(_take_texts(table.recent_texts, indices ^ KEY_MASK))
        call = calls.Call(self._run, tables, inputs, [tf.TensorSpec([], tf.float32)])
        return call.run(tables[0].partition.workers)[0]

    def _run(self, tables: list[Table], numbers: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        learning_rate, step, is_updating, other_squares = numbers.tolist()
        for table, optimizer_id in zip(tables, self.optimizer_ids, strict=True):
            if table.optimizer_id != optimizer_id:
                raise ValueError(
                    f"Another optimizer has taken {table.name} over. Give a table one optimizer."
                )
        each = functools.partial(threads.each, values=sum(x.size for x in arrays))
        rest = iter(arrays)
        given = [list(itertools.islice(rest, 2 + (t.key_dtype == "string"))) for t in tables]
        batches = each(_batch, tables, given)
        if tables[0].partition.is_split:
            batches = each(_summed, _send_to_owners(tables, batches))
        if not is_updating:
            for table, batch in zip(tables, batches, strict=True):
                table.accumulated.append(batch)
            return [np.float32(1)]
        batches = each(_prepared, tables, batches)
        factor = self._clip([batch["gradients"] for batch in batches], tables, other_squares)
        dtypes = {table.options.dtype for table in tables}
        settings = {x: self.update.settings(learning_rate, int(step), x) for x in dtypes}
        each(functools.partial(self._apply, settings), tables, batches)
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

    def _apply(self, settings: dict[str, np.ndarray], table: Table, batch: Columns) -> None:
        """Admits new keys, updates the rows of the batch, and drops the keys that are too old."""

        def new_columns(positions: np.ndarray) -> Columns:
            new = {name: batch[name][positions] for name in batch if name != "gradients"}
            return new | {"values": table.initial.rows(new["keys"])}

        def change(columns: Columns, rows: np.ndarray) -> None:
            self.update.apply(table, columns, rows, batch, settings[table.options.dtype])
            if "usage" in columns:
                admission.record_use(columns, rows, table.step)

        with table.lock:
            table.step, table.accumulated = table.step + 1, []
            if WAITING in table.stores:
                batch = admission.admit(table, batch)
            table.log_change(batch["keys"])
            table.rows.update(batch["keys"], new_columns, change)
            if max_age := table.options.max_age:
                expiry.expire(table, max_age)


def _take_texts(recent: Any, keys: tf.Tensor) -> tf.Tensor:
    texts = recent.lookup(keys)
    tf.cond(recent.size() > _MAX_RECENT_TEXTS, lambda: recent.remove(recent.export()[0]), tf.no_op)
    return texts


def _batch(table: Table, given: list[np.ndarray]) -> Columns:
    """The distinct keys of a gradient, with the sum of their rows."""
    batch = _summed([dict(zip(("keys", "gradients", "texts"), given, strict=False))])
    is_real = None
    if not batch["keys"].all():  # The branch of a tf.cond that did not run gives zeros there.
        is_real = (batch["keys"] != 0) | batch["gradients"].any(1)
    batch["keys"] ^= KEY_MASK
    if (padding := table.options.padding_key) is not None:
        is_real = (batch["keys"] != padding) & (True if is_real is None else is_real)
    return batch if is_real is None else {name: x[is_real] for name, x in batch.items()}


def _summed(batches: list[Columns]) -> Columns:
    joined = batches[0]
    if len(batches) > 1:
        joined = {name: np.concatenate([each[name] for each in batches]) for name in joined}
    firsts, sums = _loops.index.sum_by_key(joined["keys"], joined["gradients"])
    return {name: sums if name == "gradients" else x[firsts] for name, x in joined.items()}


def _prepared(table: Table, batch: Columns) -> Columns:
    """With the accumulated gradients. If a disk is full, this fails before any table changes."""
    batch = _summed([*table.accumulated, batch]) if table.accumulated else batch
    transfer.reserve(table, [batch["keys"]])
    return batch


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
    arrived = iter(distribute.Exchange(tables[0].partition.world, label, sizes, messages).send())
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
