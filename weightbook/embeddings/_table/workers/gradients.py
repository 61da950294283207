"""Sends the gradients of all tables to the workers that own their keys, in one exchange."""

import itertools
import zlib
from collections.abc import Sequence

import tensorflow as tf

from weightbook import distribute
from weightbook.embeddings._table import names, strings
from weightbook.embeddings._table.partition import Partition
from weightbook.embeddings._table.table import Table
from weightbook.embeddings._table.tracing import traced_once
from weightbook.embeddings._table.workers import words

# The columns "keys", "gradients" and, if the ids are strings, "texts".
Batch = dict[str, tf.Tensor]


def send_to_owners(tables: Sequence[Table], batches: Sequence[Batch]) -> list[Batch]:
    """Returns what this worker gets for each table. Several workers may have sent one key."""
    packed = [_pack(t.partition, batch) for t, batch in zip(tables, batches, strict=True)]
    sent, counts = zip(*itertools.chain.from_iterable(packed), strict=True)
    counts = tf.stack(counts)
    # The workers compare these, and Keras may have numbered the layers differently on each.
    labels = [names.as_given(table.name) for table in tables]
    sizes = [*(table.options.width for table in tables), zlib.crc32(repr(labels).encode())]
    label = f"a step of {labels[0]}"
    exchange = distribute.PartExchange(tables[0].partition.world, label, sizes, [counts])
    arrived, counts = exchange.send(tf.concat(sent, 0), counts)
    parts = iter(tf.split(arrived, tf.reduce_sum(counts, 1), num=len(sent)))
    return [
        _unpack(tuple(next(parts) for _ in own), table.options.dtype, table.options.width)
        for table, own in zip(tables, packed, strict=True)
    ]


@traced_once
def _pack(partition: Partition, batch: Batch) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The parts, each with its counts: keys, gradients, and the lengths and bytes of strings."""
    order, counts = words.by_owner(partition, batch["keys"])
    keys, gradients = tf.gather(batch["keys"], order), tf.gather(batch["gradients"], order)
    parts = [
        (words.to_words(keys), counts * words.words_in(tf.int64)),
        (words.to_words(gradients), counts * words.words_in(gradients.dtype, gradients.shape[1])),
    ]
    if "texts" in batch:
        data, lengths = strings.join_tensor(tf.gather(batch["texts"], order))
        workers = partition.world.workers
        totals = tf.math.unsorted_segment_sum(lengths, partition.owner_of(keys), workers)
        parts += [(lengths, counts), (tf.cast(data, tf.int32), totals)]
    return parts


@traced_once
def _unpack(parts: tuple[tf.Tensor, ...], dtype: str, width: int) -> Batch:
    keys, gradients, *texts = parts
    batch = {
        "keys": words.from_words(keys, tf.int64),
        "gradients": words.from_words(gradients, tf.as_dtype(dtype), (width,)),
    }
    if texts:
        lengths, data = texts
        batch["texts"] = strings.split_tensor(data, lengths)
    return batch
