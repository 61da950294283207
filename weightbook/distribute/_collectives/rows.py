"""Gathers and exchanges rows, of which each replica may have a different number.

TensorFlow's collective ops need one shape on every worker. So the replicas first tell each other
their counts, and then send blocks that are padded with zeros to the largest count.
"""

from typing import Any

import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives import collective_ops, rendezvous
from weightbook.distribute._collectives.rendezvous import Rendezvous, Request, shape_of


class RowExchange:
    """Sends each row to one worker, and can bring an answer for it back.

    `plan` costs one small collective. After that, `send` and `reply` cost one collective each, and
    can be called for several tensors whose rows go the same way. All workers must make the same
    calls, eagerly or in a graph. The size of the graph does not grow with the number of workers.

    To look up keys on the workers that own them:

        exchange = RowExchange.plan(world.of_workers, owners, "a lookup in users")
        rows = exchange.reply(table.lookup(exchange.send(keys)))  # One for each of `keys`.

    To hand rows over to their owners:

        received = exchange.without_padding(exchange.send(rows))
    """

    def __init__(
        self,
        world: World,
        slots: tf.Tensor,
        counts: tf.Tensor,
        destinations: tf.Tensor,
        positions: tf.Tensor,
    ) -> None:
        """For counts that the workers have already exchanged. Otherwise use `plan`.

        Args:
            world: The workers.
            slots: `Rendezvous.slots()`.
            counts: `counts[i, j]` rows go from worker i to worker j.
            destinations: For each of this worker's rows, the worker that it goes to.
            positions: For each row, how many earlier rows go to the same worker.
        """
        self._world = world
        self._block_length = tf.maximum(tf.reduce_max(counts), 1)
        self._block_starts = slots * self._block_length
        self._arriving_counts = counts[:, world.worker]
        self._places = tf.gather(self._block_starts, destinations) + positions

    @classmethod
    def plan(cls, world: World, destinations: tf.Tensor, label: str) -> "RowExchange":
        """Tells every worker how many rows to expect from each other one.

        Args:
            world: Two or more workers that count once each, as `World.of_workers` gives.
            destinations: An integer vector with, for each row, the worker that it goes to.
            label: Says what is exchanged. If it differs between the workers, all of them raise
                an error that shows it, so leave out the numbers in names that Keras made up.
        """
        goes_to = tf.one_hot(destinations, world.workers, dtype=tf.int64)
        request = Request(label, [], None, counts=tf.reduce_sum(goes_to, 0))
        agreed = rendezvous.run(world, request, lambda agreed: [agreed])
        positions = tf.reduce_sum(goes_to * tf.cumsum(goes_to, exclusive=True), 1)
        return cls(world, agreed.slots(), agreed.counts, destinations, positions)

    def send(self, rows: tf.Tensor) -> tf.Tensor:
        """The rows that all workers have for this one, with rows of zeros in between as padding."""
        padded = tf.zeros(
            _with_row_shape([self._world.workers * self._block_length], rows), rows.dtype
        )
        return self._swap_blocks(tf.tensor_scatter_nd_update(padded, self._places[:, None], rows))

    def without_padding(self, received: tf.Tensor) -> tf.Tensor:
        """The real rows in what `send` returned: worker 0's in their order, then worker 1's, ..."""
        return tf.gather(received, _ranges(self._block_starts, self._arriving_counts))

    def reply(self, answers: tf.Tensor) -> tf.Tensor:
        """Takes an answer for each row that `send` returned, and returns those for its argument."""
        return tf.gather(self._swap_blocks(answers), self._places)

    def _swap_blocks(self, rows: tf.Tensor) -> tf.Tensor:
        blocks = tf.reshape(rows, _with_row_shape([self._world.workers, -1], rows))
        arrived = collective_ops.all_to_all(self._world, blocks)
        return tf.reshape(arrived, _with_row_shape([-1], rows))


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
            blocks, slots = (
                collective_ops.gather(world, tf.concat([rows, padding], 0)),
                agreed.slots(),
            )
            rows = tf.concat([blocks[slots[w], : totals[w]] for w in range(world.workers)], 0)
        return [(_shaped_like(rows, tensor), lengths)] * len(world.devices)

    shape = shape_of(tensor)
    request = Request(f"allgather of {tensor.dtype.name} rows", [shape[1:]], tensor, shape[:1])
    return rendezvous.run(world, request, carry_out)


def _send_to_workers_of_receivers(world: World, agreed: Rendezvous, rows: tf.Tensor) -> tf.Tensor:
    """Takes the joined rows of this worker's replicas, and returns the rows sent to them."""
    # Summed over each worker's receiving replicas: [sending worker, its replica, receiving worker].
    counts = tf.reduce_sum(tf.reshape(agreed.counts, [world.workers, len(world.devices)] * 2), 3)
    own = counts[world.worker]
    run_lengths, run_starts = (
        tf.reshape(own, [-1]),
        tf.reshape(tf.cumsum(own, exclusive=True), [-1]),
    )
    destinations = tf.repeat([*range(world.workers)] * len(world.devices), run_lengths)
    positions = _ranges(run_starts, run_lengths)
    exchange = RowExchange(world, agreed.slots(), tf.reduce_sum(counts, 1), destinations, positions)

    def send() -> tf.Tensor:
        return exchange.without_padding(exchange.send(rows))

    # TensorFlow cannot scatter rows that hold no values, and only their number has to change.
    def resize() -> tf.Tensor:
        return tf.zeros(
            _with_row_shape([tf.reduce_sum(counts[..., world.worker])], rows), rows.dtype
        )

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
