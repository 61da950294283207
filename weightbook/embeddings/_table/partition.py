"""Which worker owns a key, and the collectives in which all of a table's workers take part."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from weightbook.distribute._cluster.world import World
from weightbook.distribute._collectives.collective_ops import reduce_across_workers
from weightbook.distribute._collectives.rows import gather_rows
from weightbook.embeddings import _loops
from weightbook.embeddings._table import strings
from weightbook.embeddings._table.host import eagerly_on_host

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Partition:
    """A key belongs to a shard, and shard s belongs to worker `s % workers`.

    With one worker, nothing here communicates.

    Attributes:
        world: The workers. Each counts once, because its replicas share one copy of the table.
        shards: The number of shards.
    """

    world: World
    shards: int

    @property
    def is_split(self) -> bool:
        return self.world.workers > 1

    @property
    def workers(self) -> World:
        """`world`, but the same for all tables that are not split."""
        return self.world if self.is_split else World()

    @property
    def is_chief(self) -> bool:
        return self.world.worker == 0

    @property
    def own_shards(self) -> range:
        return range(self.world.worker, self.shards, self.world.workers)

    def shard_of(self, keys: np.ndarray) -> np.ndarray:
        """The same as `hashing.shard_of`."""
        return (_loops.index.hashes(keys, 0) >> np.uint64(1)).view(np.int64) % self.shards

    def by_owner(self, keys: np.ndarray) -> tuple[np.ndarray, list[slice]]:
        """The order that sorts the keys by the workers that own them, and each one's part of it."""
        order, ends = _loops.index.by_owner(keys, self.shards, self.world.workers)
        return order, list(itertools.starmap(slice, itertools.pairwise(ends.tolist())))

    def select_own(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Keeps the rows whose "keys" belong to this worker."""
        if not self.is_split:
            return columns
        is_own = self.shard_of(columns["keys"]) % self.world.workers == self.world.worker
        return {name: values[is_own] for name, values in columns.items()}

    def own_keys(self, keys: np.ndarray) -> np.ndarray:
        return self.select_own({"keys": keys})["keys"]

    def total(self, value: Any) -> Any:
        """The sum of the workers' numbers or arrays."""
        if not self.is_split:
            return value
        with eagerly_on_host():
            return reduce_across_workers(self.world, tf.constant(np.asarray(value)), "Add").numpy()

    def joined(self, rows: np.ndarray) -> np.ndarray:
        """`all_gather` for an array."""
        if not self.is_split:
            return rows
        with eagerly_on_host():
            return self.all_gather(tf.constant(rows, tf.as_dtype(rows.dtype))).numpy()

    def all_gather(self, rows: Any) -> tf.Tensor:
        """The rows of all workers, in the order of the workers."""
        rows = tf.convert_to_tensor(rows)
        if not self.is_split:
            return rows
        if rows.dtype == tf.string:
            return strings.split_tensor(*map(self.all_gather, strings.join_tensor(rows)))
        return gather_rows(self.world, rows)[0]

    def of_each_worker(self, value: Any) -> list[Any]:
        """What each worker passes, which may be anything that JSON holds."""
        texts = self.joined(np.array([json.dumps(value).encode()], object))
        return [json.loads(text) for text in texts]

    def all_agree(self, value: Any) -> bool:
        """Whether the value has the same `repr` on all workers."""
        return len(set(self.of_each_worker(repr(value)))) == 1

    def run_or_fail_together(self, action: Callable[[], T]) -> T:
        """Calls `action`. If it raises ValueError or OSError on any worker, all of them raise."""
        try:
            result = action()
        except (ValueError, OSError) as error:
            self.of_each_worker({"message": str(error), "is_os_error": isinstance(error, OSError)})
            raise
        for worker, failure in enumerate(self.of_each_worker(None)):
            if failure:
                error_class = OSError if failure["is_os_error"] else ValueError
                raise error_class(f"On worker {worker}: {failure['message']}")
        return result


def with_most_workers(partitions: Iterable[Partition]) -> Partition:
    """If any of several tables is spread over the workers, all of those take part in a save."""
    return max(partitions, key=lambda p: p.world.workers, default=Partition(World(), 1))
