"""One worker's part of a dynamic table: what it holds."""

import dataclasses
import uuid
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightbook.embeddings._table import columns, names
from weightbook.embeddings._table.columns import Column, MappedColumn
from weightbook.embeddings._table.host import eagerly_on_host
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.lock import Lock
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.store import Store

# A table has up to two parts, each in its own store: the keys that have a row, and the keys that
# wait for admission. These names, and those of the columns, are also used in files.
ROWS, WAITING = PARTS = "rows", "waiting"
# The column of an optimizer's slot is named by this prefix and Keras's name for the slot.
SLOT = "slot."


@dataclasses.dataclass(frozen=True)
class Options:
    """The layer's arguments. `DynamicEmbedding` describes them.

    Attributes:
        dtype: The type in which rows are looked up and updated, and that of the slots.
        has_seed: Whether the user has chosen the seed. Any other is replaced by a stored table's.
        padding_key: The key of `padding_id`.
    """

    width: int
    dtype: str
    row_dtype: str
    initial: Initial
    has_seed: bool
    admit_after: int
    max_size: int | None
    eviction: str
    max_age: int | None
    padding_key: int | None
    directory: str | None


class Slot(NamedTuple):
    """What an optimizer keeps for each key: so many numbers, with this initial value."""

    initial_value: float
    width: int


class Delta(NamedTuple):
    """Identifies a delta file. A series starts with the number 0."""

    series: str
    number: int


class ChangeLog:
    """The keys whose rows were written or removed since a delta was saved.

    Attributes:
        since: That delta, or None while the first of a series is being saved.
        stores: The keys. A new store is started for each delta, and the others are dropped only
            once that is on the disk.
    """

    def __init__(self) -> None:
        self.since: Delta | None = None
        self.stores = [Store()]


class Table:
    """The keys that one worker owns, with their rows, slots and counters.

    All the shards of a worker lie in one store. Shards only decide which worker owns a key, and
    which file holds it. Whoever changes the table must be inside `with table.lock`.

    Attributes:
        given_name: Its name without Keras's counters, which may differ between workers.
        id: Finds the table's frozen copy in an exported model.
        stores: `rows` and, with admission, the store of the waiting keys, by their parts' names.
        rows: The store of the keys that have a row. Its columns are "keys", "values", one for each
            slot, "texts" if the ids are strings, and "usage" with a `max_size` or a `max_age`. That
            says in how many training steps a key has occurred, and which was the last.
        key_dtype: "int64" or "string", or None until that is known.
        step: The number of training steps so far.
        evicted: The number of keys that were evicted since the counts last decayed.
        expiring: For each store, the keys that may expire before the step `next_scan`.
        accumulated: The batches of gradients that wait for the optimizer's next update.
        changes: What the next delta must hold. Without a log, that is everything.
        last_delta: The last delta that was saved from these rows, or applied to them.
        loaded_at_step: The value of `step` when the slots were last read from a file.
        optimizer_name: The class of optimizer that the slots are for, if that is known.
        optimizer_ids: Those of the optimizers that it was given to. Only the last may train it.
        recent_texts: The strings of the keys that recently had a gradient. A gradient carries
            only int64 keys, and the optimizer needs the string when it adds a row.
    """

    def __init__(self, name: str, options: Options, partition: Partition) -> None:
        self.name, self.options, self.partition = name, options, partition
        self.given_name = names.as_given(name)
        self.id, self.lock = uuid.uuid4().int >> 65, Lock()
        self.initial = options.initial
        self.step = self.evicted = self.next_scan = 0
        self.optimizer_ids: list[int] = []
        self.key_dtype: str | None = None
        self.optimizer_name: str | None = None
        self.loaded_at_step: int | None = None
        self.changes: ChangeLog | None = None
        self.last_delta: Delta | None = None
        self.expiring: dict[str, np.ndarray] = {}
        self.accumulated: list[Any] = []
        self.recent_texts: Any = None
        if options.directory:
            columns.prepare_directory(options.directory)
        self.rows = Store(values=self.new_column(options.row_dtype, (options.width,)))
        self.stores = {ROWS: self.rows}
        if options.max_size or options.max_age:
            self.rows.columns["usage"] = Column("int64", (2,))
        if options.admit_after > 1:
            self.stores[WAITING] = Store(usage=Column("int64", (2,)))

    def new_column(self, dtype: Any, row_shape: tuple[int, ...], default: float = 0) -> Column:
        """An empty column of numbers, in the table's directory if it has one."""
        directory = self.options.directory
        arguments = dtype, row_shape, default
        return MappedColumn(directory, *arguments) if directory else Column(*arguments)

    def size(self) -> int:
        """The number of keys that have a row, over all workers. All of them must call this."""
        return int(self.partition.total(self.rows.size))

    def log_change(self, keys: np.ndarray) -> None:
        """Call this before the rows of these distinct keys change."""
        if self.changes:
            self.changes.stores[-1].put({"keys": keys})

    def remove(self, part: str, keys: np.ndarray) -> None:
        """Removes those of these distinct keys that are in one of the stores."""
        if part == ROWS:
            self.log_change(keys)
        self.stores[part].remove(keys)

    def take_seed(self, seed: int) -> None:
        """Gives unseen keys the rows that they had in a stored table."""
        if not self.options.has_seed:
            self.initial = self.initial.with_seed(seed)

    def set_key_dtype(self, key_dtype: str) -> None:
        """Records the type of the ids. The caller has checked that it does not change."""
        if self.key_dtype is None and key_dtype == "string":
            with eagerly_on_host(), self.lock:
                self.rows.columns["texts"] = Column(object, (), b"")
                self.recent_texts = tf.lookup.experimental.MutableHashTable(
                    tf.int64, tf.string, "", checkpoint=False, experimental_is_anonymous=True
                )
        self.key_dtype = key_dtype

    @property
    def slots(self) -> dict[str, Slot]:
        return {
            name.removeprefix(SLOT): Slot(column.default, column.array.shape[1])
            for name, column in self.rows.columns.items()
            if name.startswith(SLOT)
        }

    def set_slots(self, slots: dict[str, Slot], keep_values: bool, capacity: int = 0) -> None:
        """Replaces the slots. With `keep_values`, those that the table already has are kept."""
        old = self.slots
        new = {name: x for name, x in self.rows.columns.items() if not name.startswith(SLOT)}
        for name, (initial_value, width) in slots.items():
            if keep_values and name in old and old[name].width == width:
                new[SLOT + name] = self.rows.columns[SLOT + name]
            else:
                column = self.new_column(self.options.dtype, (width,), initial_value)
                new[SLOT + name] = self.rows.filled(column, capacity)
            new[SLOT + name].default = initial_value
        self.rows.columns = new

    def is_freshly_loaded(self) -> bool:
        """Whether the slots come from a file, and no step has been taken since."""
        return self.loaded_at_step == self.step

    def attach_optimizer(self, optimizer_id: int, name: str, slots: dict[str, Slot]) -> None:
        """Gives the table to an optimizer, unless that has had it already.

        The slots start afresh, unless they were just restored for the same class of optimizer.
        """
        if optimizer_id in self.optimizer_ids:
            return
        with self.lock:
            keep_values = self.is_freshly_loaded() and self.optimizer_name in (None, name)
            self.set_slots(slots, keep_values)
            self.optimizer_name, self.accumulated = name, []
            self.optimizer_ids.append(optimizer_id)
