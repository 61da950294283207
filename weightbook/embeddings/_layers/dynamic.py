"""`DynamicEmbedding`."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import distribute
from weightbook.embeddings._layers import base as _lookup
from weightbook.embeddings._storage import keras_files as _arrays
from weightbook.embeddings._storage import transfer as _transfer
from weightbook.embeddings._storage.checkpoints import nested_layers as _tracking
from weightbook.embeddings._storage.schema import ROWS, SLOT
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table import eviction as _usage
from weightbook.embeddings._table import hashing as _keys
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.resources import at_once
from weightbook.embeddings._table.table import Options, Table
from weightbook.embeddings._training.anchor import Anchor


@keras.saving.register_keras_serializable("weightbook")
class DynamicEmbedding(_lookup.Lookup):
    """An embedding table with a row for each key that it has been trained on.

    A lookup changes nothing: `DynamicEmbeddingOptimizer` adds the keys. A key without a row gives
    its initial row, which depends on the key and the initializer alone.

    A layer that is created in the scope of several workers is spread over them. All of them
    must then make the same calls to it, in the same order.

    Args:
        output_dim: The number of values in a row.
        shards: Into how many parts the keys are divided, each with an owner and a checkpoint
            file of its own. By default, one for each worker.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`, to join the rows along the ids' last axis.
        initializer: RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or Constant. Its
            seed is 0 unless it has another.
        key_dtype: `"int64"` or `"string"`. By default the first keys decide.
        admit_after: In how many training steps a key must occur before it gets a row.
        max_size: The most keys that the table holds after a training step.
        eviction: Which keys go first: by `"age"` those unseen for longest, and by `"frequency"`
            those seen in the fewest steps.
    """

    def __init__(
        self,
        output_dim: int,
        *,
        shards: int | None = None,
        combiner: str | None = None,
        initializer: Any = "random_uniform",
        key_dtype: str | None = None,
        admit_after: int = 1,
        max_size: int | None = None,
        eviction: str = "age",
        **kwargs: Any,
    ) -> None:
        super().__init__(output_dim, combiner, initializer, key_dtype, **kwargs)
        self.shards = None if shards is None else _lookup.positive("shards", shards)
        self.admit_after = _lookup.positive("admit_after", admit_after)
        self.max_size = None if max_size is None else _lookup.positive("max_size", max_size)
        self.eviction = _lookup.one_of("eviction", eviction, _usage.POLICIES)
        self.supports_jit = False  # XLA has no hash tables.

        world = distribute.world_of(tf.distribute.get_strategy()).of_workers
        options = Options(
            *(self.output_dim, self.variable_dtype, self._initial),
            *(self.admit_after, self.max_size, self.eviction),
        )
        table = Table(self.name, options, Partition(world, self.shards or world.workers))
        if self._key_dtype:
            table.declare(self._key_dtype)
        anchor = self.add_weight(
            shape=(1, self.output_dim), initializer="zeros", autocast=False, name="table"
        )
        anchor.__class__ = Anchor
        anchor.state = TableState(table)
        self._anchor, self._state = anchor, anchor.state  # Checkpoints know these names.
        _tracking.track_makers(self)

    @property
    def key_dtype(self) -> str | None:
        return table_of(self).key_dtype

    def _accept(self, dtype: Any) -> str:
        key_dtype = super()._accept(dtype)
        table_of(self).declare(key_dtype)
        return key_dtype

    def _rows(self, ids: tf.Tensor) -> tf.Tensor:
        _tracking.track_callers(self)
        keys = _keys.as_int64(ids)
        return self._anchor.linked(table_of(self).read(keys), keys, ids)

    def size(self) -> int:
        """The number of keys that have a row."""
        table = table_of(self)
        with at_once():
            return int(table.partition.total(table.rows.size()))

    def items(self, slot: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys, strings as bytes, and their rows or those of an optimizer's slot."""
        table = table_of(self)
        if slot is not None and slot not in table.slots:
            raise ValueError(
                f"{self.name} has no slot {slot!r}. It has {list(table.slots) or 'none'}; slots "
                "come with the optimizer's first step."
            )
        header = _transfer.header_of(table)
        header = dataclasses.replace(header, slots={slot: 0.0} if slot else {}, has_usage=False)
        names = "texts" if self.key_dtype == "string" else "keys", SLOT + slot if slot else "values"
        with at_once():
            chunks = [columns for _, columns in _transfer.all_chunks(table, header, [ROWS])]
            chunks.append({name: table.rows.columns[name].blank(0).numpy() for name in names})
        keys, values = (np.concatenate([chunk.pop(name) for chunk in chunks]) for name in names)
        order = np.argsort(keys)
        return keys[order], values[order]

    def assign(self, keys: Any, values: Any) -> None:
        """Sets the rows of these keys. New ones skip admission, and of a repeat the last counts."""
        ids = self._as_ids(keys, "assign")
        values = np.asarray(values, self.variable_dtype)
        if values.shape != (*ids.shape, self.output_dim):
            raise ValueError(
                f"values must have the shape {(*ids.shape, self.output_dim)}, a row for each key; "
                f"got {values.shape}."
            )
        if not values.size:
            return
        self._accept(ids.dtype)
        table, ids, values = (
            table_of(self),
            tf.reshape(ids, [-1]),
            values.reshape(-1, self.output_dim),
        )
        step = _transfer.header_of(table).chunk_size
        with at_once():
            for start in range(0, len(ids), step):
                some = ids[start : start + step]
                columns = {"keys": _keys.as_int64(some).numpy(), "texts": some.numpy()}
                _transfer.put(table, ROWS, columns | {"values": values[start : start + step]})

    def remove(self, keys: Any) -> None:
        """Forgets these keys, with their slots and counters. Unknown keys are ignored."""
        ids = tf.reshape(self._as_ids(keys, "remove"), [-1])
        super()._accept(ids.dtype)
        with at_once():
            for store in table_of(self).stores.values():
                store.remove(tf.unique(_keys.as_int64(ids)).y)

    def _as_ids(self, keys: Any, method: str) -> tf.Tensor:
        if not tf.executing_eagerly():
            raise ValueError(f"{method} changes the table at once. Call it outside tf.function.")
        return _keys.as_tensor(keys, self.key_dtype)

    def save_own_variables(self, store: Any) -> None:
        with at_once():
            _arrays.write(table_of(self), store, slots=True)

    def load_own_variables(self, store: Any) -> None:
        with at_once():
            _transfer.replace(table_of(self), _arrays.read(store, f"The file's {self.name}"))

    def get_config(self) -> dict[str, Any]:
        names = "shards", "admit_after", "max_size", "eviction"
        return super().get_config() | {name: getattr(self, name) for name in names}


def table_of(layer: DynamicEmbedding) -> Table:
    return layer._state.table
