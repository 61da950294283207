"""One worker's part of a dynamic table: what it holds, and how it is read."""

import dataclasses
import itertools

import tensorflow as tf

from weightbook import kernels
from weightbook.embeddings._table import exchange, usage
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import HOST, Column, HashTable, Scalar, eagerly_on_host
from weightbook.embeddings._table.store import Store

# A table has up to two parts, each in its own store: the keys that have a row, and the keys that
# wait for admission. These names, and those of the columns, are also used in files.
ROWS, WAITING = PARTS = "rows", "waiting"
# The column of an optimizer's slot is named by this prefix and Keras's name for the slot.
SLOT = "slot."

_optimizer_ids = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Options:
    """The layer's arguments. `DynamicEmbedding` describes them."""

    width: int
    dtype: str
    initial: Initial
    admit_after: int
    max_size: int | None
    eviction: str


class Table:
    """The keys that one worker owns, with their rows, slots and counters.

    All the shards of a worker lie in one store. Shards only decide which worker owns a key, and
    which file holds it.

    Attributes:
        rows: The store of the keys that have a row. Its columns are "keys", "values", one for each
            slot, "usage" if there is a `max_size`, and "texts" if the ids are strings.
        stores: `rows` and, with admission, the store of the waiting keys, by their parts' names.
        key_dtype: "int64" or "string", or None until that is known.
        step: The number of training steps so far.
        loaded_at_step: The value of `step` when the slots were last read from a file.
        optimizer_name: The class of optimizer that the slots are for, if that is known.
        optimizer_id: Identifies the one optimizer that may train the table, or is 0. It is a
            variable, so that a step that was traced for an earlier optimizer notices the change.
        recent_texts: The strings of the keys that recently had a gradient. A gradient carries
            only int64 keys, and the optimizer needs the string when it adds a row.
        holds_all_shards: Is 1 in a loaded SavedModel, even if several workers wrote it.
    """

    def __init__(self, name: str, options: Options, partition: Partition) -> None:
        self.name, self.options, self.partition = name, options, partition
        self.key_dtype: str | None = None
        self.optimizer_name: str | None = None
        self.loaded_at_step: int | None = None
        self.step, self.optimizer_id, self.holds_all_shards = Scalar(), Scalar(), Scalar()
        self.recent_texts = HashTable(tf.string, b"")
        self.rows = Store()
        self.stores = {ROWS: self.rows}
        with eagerly_on_host():
            self.rows.add_column("values", Column(options.dtype, (options.width,)))
            if options.max_size:
                self.rows.add_column("usage", usage.new_column())
            if options.admit_after > 1:
                self.stores[WAITING] = Store()
                self.stores[WAITING].add_column("usage", usage.new_column())

    def size(self) -> int:
        """The number of keys that have a row, over all workers. All of them must call this."""
        with eagerly_on_host():
            return int(self.partition.all_reduce(self.rows.size()))

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        """The row of each key, or its initial row if it has none. The table does not change."""
        with tf.device(HOST):
            if not self.partition.is_split:
                return self._lookup_locally(keys)
            if tf.executing_eagerly() or self.partition.world.in_replica:
                return exchange.read_from_owners(
                    self.partition, self.name, keys, self._lookup_locally
                )
            # This trace may be for an export, whose graph must hold no collective. Whether it was
            # is known only when the graph runs.
            problem = (
                f"{self.name} is spread over the workers. Look keys up eagerly or inside "
                "strategy.run, and not in a tf.function outside it."
            )
            check = tf.debugging.Assert(self.holds_all_shards.read() > 0, [problem])
            with tf.control_dependencies([check]):
                return self._lookup_locally(tf.identity(keys))

    def _lookup_locally(self, keys: tf.Tensor) -> tf.Tensor:
        rows = self.rows.find(keys)
        with kernels.uncompiled():  # XLA would compile again whenever the table has grown.
            values = kernels.embedding_gather(self.rows.columns["values"], tf.maximum(rows, 0))
        return self.options.initial.fill_missing(values, keys, rows < 0)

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
        with eagerly_on_host():
            keep_values = self.is_freshly_loaded() and self.optimizer_name in (None, name)
            self.set_slots(slots, keep_values)
            self.optimizer_name, optimizer_id = name, next(_optimizer_ids)
            self.optimizer_id.assign(optimizer_id)
        return optimizer_id
