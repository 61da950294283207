"""Gathers and exchanges rows, of which each replica may have a different number.

TensorFlow's collective ops need one shape on every worker. So the replicas first tell each other
their counts, and then send blocks that are padded with zeros to the largest count.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops, rendezvous
from weightbook.distribute._collectives.rendezvous import Rendezvous, Request, shape_of


def exchange_rows(world: World, tensor: tf.Tensor, splits: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Sends the first `splits[0]` rows to rank 0, and so on.

    Returns:
        The rows for this replica in the order of their senders, and how many came from each.
    """
    local = len(world.devices)
    own_ranks = slice(world.first_rank, world.first_rank + local)

    def carry_out(agreed: Rendezvous) -> list[Any]:
        counts, rows = agreed.counts, tf.concat(agreed.payloads, 0)  # counts[sender, receiver]
        if world.workers > 1:
            rows = _send_to_workers_of_receivers(world, agreed, rows)
        # Now there is a run of rows for each sender, and within that for each replica here.
        runs = tf.split(rows, tf.reshape(counts[:, own_ranks], [-1]), num=world.size * local)
        results = [_shaped_like(tf.concat(runs[i::local], 0), tensor) for i in range(local)]
        return [(rows, counts[:, world.first_rank + i]) for i, rows in enumerate(results)]

    label = f"alltoall of {tensor.dtype.name} rows"
    return rendezvous.run(world, Request(label, [shape_of(tensor)[1:]], tensor, splits), carry_out)


def gather_rows(world: World, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows of all replicas in the order of their ranks, and how many each replica gave."""

    def carry_out(agreed: Rendezvous) -> list[Any]:
        lengths, rows = agreed.counts[:, 0], tf.concat(agreed.payloads, 0)
        if world.workers > 1:
            totals = tf.reduce_sum(tf.reshape(lengths, [world.workers, -1]), 1)
            missing = tf.reduce_max(totals) - totals[world.worker]
            padding = tf.zeros(_with_row_shape([missing], rows), rows.dtype)
            blocks = collective_ops.gather(world, tf.concat([rows, padding], 0))
            slots = agreed.slots()
            rows = tf.concat([blocks[slots[w], : totals[w]] for w in range(world.workers)], 0)
        return [(_shaped_like(rows, tensor), lengths)] * len(world.devices)

    shape = shape_of(tensor)
    request = Request(f"allgather of {tensor.dtype.name} rows", [shape[1:]], tensor, shape[:1])
    return rendezvous.run(world, request, carry_out)


def of_each_worker(world: World, integers: int | list[int]) -> np.ndarray:
    """Stacks what each worker passes, in the order of the workers. It only runs eagerly."""
    return gather_rows(world.of_workers, tf.constant([integers], tf.int64))[0].numpy()


def gather_counts(world: World, request: Request) -> tf.Tensor:
    """Stacks the requests' payloads, which are vectors of one length, in the order of the ranks."""

    def carry_out(agreed: Rendezvous) -> list[Any]:
        counts = tf.stack(agreed.payloads)
        if world.workers > 1:
            counts = tf.gather(collective_ops.gather(world, counts), agreed.slots())
        return [tf.reshape(counts, [world.size, -1])] * len(world.devices)

    return rendezvous.run(world, request, carry_out)


def _send_to_workers_of_receivers(world: World, agreed: Rendezvous, rows: tf.Tensor) -> tf.Tensor:
    """Takes the joined rows of this worker's replicas, and returns the rows sent to them."""
    # Summed over each worker's receiving replicas: [sending worker, its replica, receiving worker].
    counts = tf.reduce_sum(tf.reshape(agreed.counts, [world.workers, len(world.devices)] * 2), 3)
    between, own = tf.reduce_sum(counts, 1), counts[world.worker]
    block_length = tf.maximum(tf.reduce_max(between), 1)
    block_starts = agreed.slots() * block_length
    # A run is the rows that one of this worker's replicas has for one worker.
    run_starts = block_starts + tf.cumsum(own, exclusive=True)
    places = _ranges(tf.reshape(run_starts, [-1]), tf.reshape(own, [-1]))

    def send() -> tf.Tensor:
        padded = tf.zeros(_with_row_shape([world.workers * block_length], rows), rows.dtype)
        padded = tf.tensor_scatter_nd_update(padded, places[:, None], rows)
        blocks = tf.reshape(padded, _with_row_shape([world.workers, -1], rows))
        arrived = tf.reshape(collective_ops.all_to_all(world, blocks), _with_row_shape([-1], rows))
        return tf.gather(arrived, _ranges(block_starts, between[:, world.worker]))

    # TensorFlow cannot scatter rows that hold no values, and only their number has to change.
    def resize() -> tf.Tensor:
        arriving = tf.reduce_sum(counts[..., world.worker])
        return tf.zeros(_with_row_shape([arriving], rows), rows.dtype)

    if (row_size := rows.shape[1:].num_elements()) is None:
        return tf.cond(tf.reduce_prod(tf.shape(rows)[1:]) > 0, send, resize)
    return send() if row_size else resize()


def _ranges(starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """`range(start, start + length)` for each pair, joined. It is one op, however many pairs."""
    return tf.raw_ops.RaggedRange(starts=starts, limits=starts + lengths, deltas=1).rt_dense_values


def _with_row_shape(leading: list[Any], rows: tf.Tensor) -> Any:
    """The shape of `rows`, with `leading` in place of the first size."""
    if rows.shape[1:].is_fully_defined():
        return [*leading, *rows.shape[1:]]
    return tf.concat([tf.cast(leading, tf.int64), tf.shape(rows, tf.int64)[1:]], 0)


def _shaped_like(rows: tf.Tensor, example: tf.Tensor) -> tf.Tensor:
    """Tells a graph that `rows` differs from `example` only in its first size."""
    rows.set_shape(tf.TensorShape([None]).concatenate(example.shape[1:]))
    return rows
