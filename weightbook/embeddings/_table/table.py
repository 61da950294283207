"""One worker's part of a dynamic table: what it holds."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightbook.embeddings._table import usage
from weightbook.embeddings._table.initial_rows import Initial, InitialRows
from weightbook.embeddings._table.lock import Lock
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import Column, HashTable, Scalar, eagerly_on_host
from weightbook.embeddings._table.store import Store
from weightbook.embeddings._table.tracing import Traceable

# A table has up to two parts, each in its own store: the keys that have a row, and the keys that
# wait for admission. These names, and those of the columns, are also used in files.
ROWS, WAITING = PARTS = "rows", "waiting"
# The column of an optimizer's slot is named by this prefix and Keras's name for the slot.
SLOT = "slot."

_optimizer_ids = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Options:
    """The layer's arguments. `DynamicEmbedding` describes them.

    Attributes:
        dtype: The type in which rows are looked up and updated, and that of the slots.
        padding_key: The key of `padding_id`.
    """

    width: int
    dtype: str
    row_dtype: str
    initial: Initial
    admit_after: int
    max_size: int | None
    eviction: str
    max_age: int | None
    padding_key: int | None


class Delta(NamedTuple):
    """Identifies a delta file. A full one starts a series, with the number 0."""

    series: str
    number: int


class ChangeLog(Traceable):
    """The keys whose rows were written or removed. It stays empty until it is started.

    Attributes:
        since: The delta that was saved from the table just before these changes, if any.
    """

    traced_fields = "is_on", "keys"

    def __init__(self) -> None:
        self.is_on, self.keys = Scalar(), HashTable(tf.int64, 0)
        self.since: Delta | None = None

    def add(self, keys: tf.Tensor) -> None:
        # A slice of size -1 takes all of them. That is quicker than a branch.
        keys = tf.slice(keys, np.zeros(1, np.int64), tf.reshape(-self.is_on.read(), [1]))
        self.keys.insert(keys, keys)

    def restart(self) -> tf.Tensor:
        """Returns the keys so far."""
        keys = self.keys.keys()
        self.keys.clear()
        self.is_on.assign(1)
        return keys

    def stop(self) -> None:
        self.keys.clear()
        self.is_on.assign(0)
        self.since = None


class Table(Traceable):
    """The keys that one worker owns, with their rows, slots and counters.

    All the shards of a worker lie in one store. Shards only decide which worker owns a key, and
    which file holds it. Whoever changes a store must be inside `lock.writing()`.

    Attributes:
        stores: `rows` and, with admission, the store of the waiting keys, by their parts' names.
        limits: Those of `admit_after`, `max_size`, `max_age` and `padding_key` that are set. They
            are NumPy values, so that tables with different limits share a graph.
        key_dtype: "int64" or "string", or None until that is known.
        step: The number of training steps so far.
        evicted: The number of keys that were evicted since the counts last decayed.
        expiring: For each store, the keys that may expire before the step `next_scan`.
        changes: The keys that the next delta must hold.
        last_delta: The last delta that was saved from these rows, or applied to them.
        loaded_at_step: The value of `step` when the slots were last read from a file.
        optimizer_name: The class of optimizer that the slots are for, if that is known.
        optimizer_id: Identifies the one optimizer that may train the table, or is 0. It is a
            variable, so that a step that was traced for an earlier optimizer notices the change.
        recent_texts: The strings of the keys that recently had a gradient. A gradient carries
            only int64 keys, and the optimizer needs the string when it adds a row.
        holds_all_shards: Is 1 in a loaded SavedModel, even if several workers wrote it.
    """

    traced_fields = (
        *("stores", "limits", "initial", "lock", "changes"),
        *("step", "evicted", "expiring", "next_scan", "optimizer_id"),
    )

    def __init__(self, name: str, options: Options, partition: Partition) -> None:
        self.name, self.options, self.partition = name, options, partition
        self.key_dtype: str | None = None
        self.optimizer_name: str | None = None
        self.loaded_at_step: int | None = None
        self.last_delta: Delta | None = None
        limits = {n: getattr(options, n) for n in ("max_size", "max_age", "padding_key")}
        limits["admit_after"] = options.admit_after if options.admit_after > 1 else None
        self.limits: dict[str, Any] = {n: np.int64(x) for n, x in limits.items() if x is not None}
        self.initial = InitialRows(options.initial, options.width, options.dtype)
        self.lock, self.changes = Lock(), ChangeLog()
        self.step = Scalar()
        # Each resource that a step takes slows its calls down, so these exist only where needed.
        self.evicted: Any = Scalar() if options.max_size else None
        self.next_scan: Any = Scalar() if options.max_age else None
        self.optimizer_id, self.holds_all_shards = Scalar(), Scalar()
        self.recent_texts = HashTable(tf.string, b"")
        self.stores = {ROWS: Store()}
        with eagerly_on_host():
            self.rows.add_column("values", Column(options.row_dtype, (options.width,)))
            if options.max_size or options.max_age:
                self.rows.add_column("usage", usage.new_column())
            if options.admit_after > 1:
                self.stores[WAITING] = Store()
                self.stores[WAITING].add_column("usage", usage.new_column())
        self.expiring = {part: Column(tf.int64, (2,)) for part in self.stores if options.max_age}

    @property
    def rows(self) -> Store:
        """The store of the keys that have a row.

        Its columns are "keys", "values", one for each slot, "usage" if there is a `max_size` or a
        `max_age`, and "texts" if the ids are strings.
        """
        return self.stores[ROWS]

    def size(self) -> int:
        """The number of keys that have a row, over all workers. All of them must call this."""
        with eagerly_on_host():
            return int(self.partition.all_reduce(self.rows.size()))

    def remove(self, part: str, keys: tf.Tensor) -> None:
        """Removes those of these distinct keys that are in one of the stores."""
        self.stores[part].remove(keys)
        if part == ROWS:
            self.changes.add(keys)

    def set_key_dtype(self, key_dtype: str) -> None:
        """Records the type of the ids. The caller has checked that it does not change."""
        if self.key_dtype is None and key_dtype == "string":
            with eagerly_on_host():
                self.rows.add_column("texts", Column(tf.string))
        self.key_dtype = key_dtype

    @property
    def slots(self) -> dict[str, float]:
        """The initial value of each of the optimizer's slots, by its name."""
        columns = self.rows.columns.items()
        return {name.removeprefix(SLOT): c.default for name, c in columns if name.startswith(SLOT)}

    def set_slots(self, slots: dict[str, float], keep_values: bool) -> None:
        """Replaces the slots. With `keep_values`, those that the table already has are kept."""
        for name in self.slots:
            if not (keep_values and name in slots):
                del self.rows.columns[SLOT + name]
        for name, initial_value in slots.items():
            if SLOT + name not in self.rows.columns:
                column = Column(self.options.dtype, (self.options.width,), initial_value)
                self.rows.add_column(SLOT + name, column)
            self.rows.columns[SLOT + name].default = initial_value

    def is_freshly_loaded(self) -> bool:
        """Whether the slots come from a file, and no step has been taken since."""
        return self.loaded_at_step == int(self.step.read())

    def attach_optimizer(self, name: str, slots: dict[str, float]) -> int:
        """Gives the table to a new optimizer, and returns the `optimizer_id` of its steps.

        The slots start afresh, unless they were just restored for the same class of optimizer.
        """
        with eagerly_on_host(), self.lock.writing():
            keep_values = self.is_freshly_loaded() and self.optimizer_name in (None, name)
            self.set_slots(slots, keep_values)
            self.optimizer_name, optimizer_id = name, next(_optimizer_ids)
            self.optimizer_id.assign(optimizer_id)
        return optimizer_id
