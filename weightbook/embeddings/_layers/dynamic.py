"""`DynamicEmbedding`, the layer whose table grows as it trains."""

import dataclasses
import os
import random
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import arguments, files
from weightbook.distribute._cluster.world import world_of
from weightbook.embeddings._layers import base, inputs, padding
from weightbook.embeddings._storage import checks, keras_files, matching, schema, transfer
from weightbook.embeddings._storage.state import TableState
from weightbook.embeddings._table import hashing, initial_rows, lookup, names, top_k
from weightbook.embeddings._table.eviction import RULES as EVICTION_RULES
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import ROWS, SLOT, Options, Table
from weightbook.embeddings._training.table_variable import TableVariable


@keras.saving.register_keras_serializable("weightbook")
class DynamicEmbedding(base.BaseEmbedding):
    """An embedding table that needs no vocabulary: it has a row for each key it was trained on.

    >>> users = wb.embeddings.DynamicEmbedding(4)
    >>> ranker = keras.Sequential([users, keras.layers.Dense(1)])
    >>> ranker.compile(wb.embeddings.DynamicEmbeddingOptimizer("adam"), "mse")
    >>> _ = ranker.fit(np.array([7, 2**60, 7, -3]), np.ones(4), verbose=0)
    >>> keys, rows = users.items()
    >>> keys.tolist(), rows.shape
    ([-3, 7, 1152921504606846976], (3, 4))

    A lookup never changes the table: `DynamicEmbeddingOptimizer` adds the keys. A key without a
    row gives its initial row, which depends only on the key, the initializer and the seed.

    A layer that is created in the scope of several workers is spread over them. All of them
    must then make the same calls to it, in the same order.

    Args:
        output_dim: The number of values in a row.
        shards: The number of parts into which the keys are divided. Each part belongs to one
            worker and has its own checkpoint file. By default, one for each worker.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`, to join the rows along the last axis of the ids.
        initializer: RandomUniform, RandomNormal, TruncatedNormal, Zeros, Ones or Constant. If it
            has no seed, that comes from the table's name, or without one is drawn at random.
        key_dtype: `"int64"` or `"string"`. By default, the first ids decide.
        admit_after: The number of training steps in which a key must occur to get a row.
        max_size: The most keys that the table holds after a training step.
        eviction: Which keys are dropped first at `max_size`. With `"age"`, those that have not
            occurred for longest. With `"frequency"`, those that occurred in the fewest steps.
            These counts halve each time that `max_size` keys have been dropped.
        max_age: A key is forgotten once it has not occurred for this many training steps.
        padding_id: An id whose row is zero and is never stored. Combiners leave it out, and it
            makes a Keras mask.
        row_dtype: `"float16"` or `"bfloat16"`, to store the rows in half the memory. Lookups and
            the optimizer's slots stay float32.
        directory: A local folder in whose files to keep the rows and slots, so that they can
            outgrow memory. It is working space, and no saved model remembers it.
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
        max_age: int | None = None,
        padding_id: int | str | None = None,
        row_dtype: str | None = None,
        directory: files.Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(output_dim, combiner, initializer, key_dtype, padding_id, **kwargs)
        self.shards = None if shards is None else arguments.integer("shards", shards, 1)
        self.admit_after = arguments.integer("admit_after", admit_after, 1)
        self.max_size = None if max_size is None else arguments.integer("max_size", max_size, 1)
        self.eviction = arguments.one_of("eviction", eviction, tuple(EVICTION_RULES))
        self.max_age = None if max_age is None else arguments.integer("max_age", max_age, 1)
        self.row_dtype = base.dtype_name("row_dtype", row_dtype, (None, *schema.ROW_DTYPES))
        self.supports_jit = False  # XLA cannot call Python.

        world = world_of(tf.distribute.get_strategy()).of_workers
        partition = Partition(world, self.shards or world.workers)
        has_seed = initial_rows.has_seed(self.initializer)
        seed = self.initial.seed if has_seed else _default_seed(self.name, partition)
        options = Options(
            width=self.output_dim,
            dtype=self._working_dtype,
            row_dtype=self.row_dtype or self.variable_dtype,
            initial=self.initial.with_seed(seed),
            has_seed=has_seed,
            admit_after=self.admit_after,
            max_size=self.max_size,
            eviction=self.eviction,
            max_age=self.max_age,
            padding_key=padding.key_of(self.padding_id),
            directory=None if directory is None else _local_folder(directory),
        )
        table = Table(self.name, options, partition)
        if self._key_dtype:
            table.set_key_dtype(self._key_dtype)
        variable = self.add_weight(
            shape=(1, self.output_dim),
            initializer="zeros",
            dtype=options.dtype,
            autocast=False,
            name="table",
        )
        variable.__class__ = TableVariable  # `add_weight` cannot create a subclass.
        variable.state = TableState(table)
        self._anchor, self._state = variable, variable.state  # Checkpoints store these two names.

    @property
    def key_dtype(self) -> str | None:
        return table_of(self).key_dtype

    def _accept_dtype(self, dtype: Any) -> str:
        key_dtype = super()._accept_dtype(dtype)
        table_of(self).set_key_dtype(key_dtype)
        return key_dtype

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        keys = hashing.to_keys(ids)
        return self._anchor.attach_gradient(lookup.rows_of(table_of(self), keys), keys, ids)

    def _top_k(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        if not tf.executing_eagerly():  # The graph depends on the type of the keys from now on.
            self._accept_dtype(self.input_dtype)
        return top_k.top_k(table_of(self), queries, k)

    @tf.autograph.experimental.do_not_convert
    def size(self) -> Any:
        """The number of keys that have a row: an int or, inside a `tf.function`, a tensor."""
        return table_of(self).size() if tf.executing_eagerly() else lookup.size_of(table_of(self))

    def items(self, slot: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys and their rows, as NumPy arrays. String keys are given as bytes.

        Args:
            slot: Keras's name for one of the optimizer's slots, such as `"momentum"`, to get that
                in place of the rows.
        """
        checks.check_eager("items")
        table = table_of(self)
        if slot is not None and slot not in table.slots:
            raise ValueError(
                f"{self.name} has no slot {slot!r}. It has {list(table.slots) or 'none'}; slots "
                "come with the optimizer's first step."
            )
        header = transfer.header_of(table)
        slots = {slot: header.slots[slot]} if slot else {}
        header = dataclasses.replace(header, slots=slots, has_usage=False)
        wanted = (
            "texts" if self.key_dtype == "string" else "keys",
            SLOT + slot if slot else "values",
        )
        # The first chunk is empty, and gives the types and shapes if the table is empty too.
        chunks = [transfer.empty_chunk(header, ROWS), *transfer.all_chunks(table, header, ROWS)]
        keys, values = (np.concatenate([chunk.pop(name) for chunk in chunks]) for name in wanted)
        order = np.argsort(keys)
        return keys[order], values[order].astype(self._working_dtype, copy=False)

    def assign(self, keys: Any, values: Any) -> None:
        """Sets the rows of these keys.

        >>> table = wb.embeddings.DynamicEmbedding(2)
        >>> table.assign(["cat", "dog"], [[1, 2], [3, 4]])
        >>> table(["dog"]).numpy().tolist()
        [[3.0, 4.0]]

        New keys skip admission. If a key repeats, its last row counts.
        """
        ids = self._eager_ids(keys, "assign")
        values = np.asarray(values, self._working_dtype)
        if values.shape != (*ids.shape, self.output_dim):
            raise ValueError(
                f"values must have the shape {(*ids.shape, self.output_dim)}, a row for each key; "
                f"got {values.shape}."
            )
        if not values.size:
            return
        self._accept_dtype(ids.dtype)
        ids, values = tf.reshape(ids, [-1]), values.reshape(-1, self.output_dim)
        table = table_of(self)
        if self.padding_id is not None and not tf.reduce_all(padding.is_real(ids, self.padding_id)):
            raise ValueError(
                f"{self.padding_id!r} is the padding_id of {self.name}, whose row is always zero. "
                "Leave it out of the keys."
            )
        checks.check_range(table, values, "values")
        columns = {"keys": hashing.to_key_array(ids), "texts": ids.numpy(), "values": values}
        transfer.put(table, ROWS, columns)  # Only a table of strings has a column for "texts".

    def remove(self, keys: Any) -> None:
        """Forgets these keys, with their slots and counters. Unknown keys are ignored."""
        ids = tf.reshape(self._eager_ids(keys, "remove"), [-1])
        super()._accept_dtype(ids.dtype)  # Checks the type, without fixing it for an empty table.
        transfer.remove(table_of(self), hashing.to_key_array(ids))

    def _eager_ids(self, keys: Any, method: str) -> tf.Tensor:
        checks.check_eager(method)
        return inputs.as_tensor(keys, self.key_dtype)

    def save_own_variables(self, store: Any) -> None:
        keras_files.write(table_of(self), store, with_slots=True)

    def load_own_variables(self, store: Any) -> None:
        stored = keras_files.read(store, f"The file's {self.name}")
        table = matching.target_of(stored.header.name, stored.source, table_of(self))
        transfer.replace(table, stored)

    def get_config(self) -> dict[str, Any]:
        own = "shards", "admit_after", "max_size", "eviction", "max_age", "row_dtype"
        return super().get_config() | {name: getattr(self, name) for name in own}


def _default_seed(name: str, partition: Partition) -> int:
    # `keras.utils.set_random_seed` seeds `random`. A made-up name varies from model to model.
    own = random.getrandbits(32) if names.is_made_up(name) else zlib.crc32(name.encode())
    return partition.of_each_worker(own)[0]


def _local_folder(directory: files.Path) -> str:
    if not files.is_local(path := files.as_path(directory, "directory")):
        raise ValueError(f"directory must be a folder on this machine; got {path}.")
    return os.path.abspath(path)


def table_of(layer: DynamicEmbedding) -> Table:
    return layer._state.table  # noqa: SLF001
