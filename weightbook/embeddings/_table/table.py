"""A worker's part of a dynamic table: how it is read, and how it learns."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from weightbook import kernels
from weightbook.embeddings._storage.schema import ROWS, SLOT, WAITING
from weightbook.embeddings._table import eviction as _usage
from weightbook.embeddings._table.initial_rows import Initial
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import HOST, Column, Counter, Map, at_once
from weightbook.embeddings._table.store import Columns, Store
from weightbook.embeddings._training import gradients as _sums

# How many keys may wait for admission, for each that max_size allows.
_WAITING_PER_KEY = 4
_MAX_SPELLINGS = 2**18

_owners = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Options:
    width: int
    dtype: str
    initial: Initial
    admit_after: int
    max_size: int | None
    eviction: str


class Table:
    """All the shards of one worker lie in one store. Shards decide only owners and files.

    Attributes:
        stores: The rows and, with admission, the keys that wait for it.
        step: Counts the table's training steps.
        whole: Set only in a loaded SavedModel, which holds all shards even if a worker wrote it.
        spellings: The strings of the keys that lately had a gradient, which cannot carry them.
        optimizer: The kind of optimizer that the slots are for, if that is known.
        owner: Stands for the optimizer that has been given the slots.
        loaded_at: The step at which the slots were read from a file.
    """

    def __init__(self, name: str, options: Options, partition: Partition) -> None:
        self.name, self.options, self.partition = name, options, partition
        self.key_dtype: str | None = None
        self.optimizer: str | None = None
        self.loaded_at: int | None = None
        self.step, self.owner, self.whole = Counter(), Counter(), Counter()
        self.spellings = Map(tf.string, b"")
        self.rows = Store()
        self.stores = {ROWS: self.rows}
        with at_once():
            self.rows.add_column("values", Column(options.dtype, (options.width,)))
            if options.max_size:
                self.rows.add_column("usage", _usage.column())
            if options.admit_after > 1:
                self.stores[WAITING] = Store()
                self.stores[WAITING].add_column("usage", _usage.column())

    @property
    def slots(self) -> dict[str, float]:
        """Each slot's first value."""
        columns = self.rows.columns.items()
        return {name.removeprefix(SLOT): c.fill for name, c in columns if name.startswith(SLOT)}

    def declare(self, key_dtype: str) -> None:
        """Settles the type of the keys. It has been checked against an earlier one."""
        if self.key_dtype is None and key_dtype == "string":
            with at_once():
                self.rows.add_column("texts", Column(tf.string))
        self.key_dtype = key_dtype

    def set_slots(self, slots: dict[str, float], keep: bool) -> None:
        """Makes these the slots. With `keep`, those that the table has keep their values."""
        for name in self.slots:
            if not (keep and name in slots):
                del self.rows.columns[SLOT + name]
        for name, fill in slots.items():
            if SLOT + name not in self.rows.columns:
                column = Column(self.options.dtype, (self.options.width,), fill)
                self.rows.add_column(SLOT + name, column)
            self.rows.columns[SLOT + name].fill = fill

    def attach(self, optimizer: str, slots: dict[str, float]) -> int:
        """Hands the table to a new optimizer, and gives the `owner` that it must show.

        Slots that come straight from a file are kept, as the optimizer's own variables would be.
        """
        with at_once():
            restored = self.loaded_at == int(self.step.read())
            self.set_slots(slots, keep=restored and self.optimizer in (None, optimizer))
            self.optimizer, owner = optimizer, next(_owners)
            self.owner.assign(owner)
        return owner

    def read(self, keys: tf.Tensor) -> tf.Tensor:
        """The row of each key, or else its initial row. Nothing changes."""
        with tf.device(HOST):
            if not self.partition.is_split:
                return self._read_own(keys)
            if tf.executing_eagerly() or self.partition.world.in_replica:
                return self.partition.fetch(keys, self._read_own, self.name)
            # This may be an export, whose graph must hold no collective.
            problem = (
                f"{self.name} is spread over the workers. Look keys up eagerly or inside "
                "strategy.run, and not in a tf.function outside it."
            )
            with tf.control_dependencies([tf.debugging.Assert(self.whole.read() > 0, [problem])]):
                return self._read_own(tf.identity(keys))

    def _read_own(self, keys: tf.Tensor) -> tf.Tensor:
        rows = self.rows.index.find(keys)
        with kernels.uncompiled():  # XLA would compile again whenever the table has grown.
            values = kernels.embedding_gather(self.rows.columns["values"], tf.maximum(rows, 0))
        return self.options.initial.filled(values, keys, rows < 0)

    def collect(self, keys: tf.Tensor, gradients: tf.Tensor) -> dict[str, tf.Tensor]:
        """From this worker's row gradients, the sums over all workers for the keys that it owns."""
        keys, gradients = _sums.by_key(keys, gradients)
        texts = None
        if self.key_dtype == "string":
            texts = self.spellings.find(keys)
            tf.cond(self.spellings.size() > _MAX_SPELLINGS, self.spellings.clear, lambda: None)
        if self.partition.is_split:
            arrived, gradients, texts = self.partition.send(keys, gradients, texts, self.name)
            keys, gradients = _sums.by_key(arrived, gradients)
            if texts is not None:
                places = tf.unique(arrived).idx
                firsts = tf.math.unsorted_segment_min(
                    tf.range(tf.size(places)), places, tf.size(keys)
                )
                texts = tf.gather(texts, firsts)
        return {"keys": keys, "gradients": gradients} | ({} if texts is None else {"texts": texts})

    def learn(self, owner: int, batch: Columns, update: Callable[..., tf.Tensor]) -> None:
        """One training step on what `collect` gave. See `Rule.step` for `update`'s arguments."""
        options = self.options
        problem = f"Another optimizer has taken {self.name} over. Give a table one optimizer."
        with tf.control_dependencies([tf.debugging.Assert(self.owner.read() == owner, [problem])]):
            batch = {name: tf.identity(values) for name, values in batch.items()}
            step = self.step.read() + 1
        self.step.assign(step)
        if WAITING in self.stores:
            batch = self._admitted(batch, step)

        def first_columns(places: tf.Tensor) -> Columns:
            new = {name: tf.gather(batch[name], places) for name in batch if name != "gradients"}
            return new | {"values": options.initial.rows(new["keys"], options.width, options.dtype)}

        rows = self.rows.ensure(batch["keys"], first_columns)
        slots = {name: self.rows.read(SLOT + name, rows) for name in self.slots}
        values = update(self.rows.read("values", rows), batch["gradients"], slots)
        self.rows.write(rows, {"values": values} | {SLOT + n: slot for n, slot in slots.items()})
        if options.max_size:
            _usage.count(self.rows, rows, step)
            _usage.evict(self.rows, self.partition, options.max_size, options.eviction)
            if waiting := self.stores.get(WAITING):
                _usage.evict(waiting, self.partition, _WAITING_PER_KEY * options.max_size, "age")

    def _admitted(self, batch: Columns, step: tf.Tensor) -> dict[str, Any]:
        """The part of the batch that has a row or has now earned one, with its earlier usage."""
        waiting, is_known = self.stores[WAITING], self.rows.index.find(batch["keys"]) >= 0
        places = tf.where(~is_known)
        strangers = tf.gather(batch["keys"], places[:, 0])
        counts = _usage.count(waiting, waiting.ensure(strangers, lambda _: {}), step)
        waiting.remove(strangers[counts >= self.options.admit_after])
        counts = tf.scatter_nd(places, counts, tf.shape(is_known, tf.int64))
        kept = tf.where(is_known | (counts >= self.options.admit_after))[:, 0]
        batch = {**batch, "usage": _usage.of(counts - 1, step)}
        return {name: tf.gather(values, kept) for name, values in batch.items()}
