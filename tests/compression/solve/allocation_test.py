"""Allocating bytes, against brute force."""

import itertools

import numpy as np
import tensorflow as tf

from tests import helpers
from weightbook.compression import Choice
from weightbook.compression._solve import allocation


@helpers.quick
class AllocationTest(helpers.TestCase):
    def test_a_small_weight_with_a_huge_loss_does_not_take_blocks_from_the_others(self):
        choices = Choice(4, "channel"), Choice(4, "block"), Choice(8, "channel")
        large = list(map(allocation.Candidate, choices, (800, 900, 1600), (1, 0.4, 0.004)))
        small = list(map(allocation.Candidate, choices[::2], (8, 16), (50, 0.2)))
        candidates = {"a": large, "b": large, "small": small}
        kept = allocation.without_slow_blocks(candidates, {"a": 7, "b": 10, "small": 83}, 3216)
        # Both gain more than their time is worth, but together they would be too slow.
        self.assertEqual(kept, candidates | {"b": large[::2]})

    def test_against_trying_every_allocation(self):
        rng = np.random.default_rng(0)
        for _ in range(30):
            candidates = {
                key: [
                    allocation.Candidate(None, int(size), rng.uniform(0.5, 2) / size**2)
                    for size in rng.integers(10, 100, 5)
                ]
                for key in "abc"
            }
            every = [
                dict(zip("abc", o, strict=True)) for o in itertools.product(*candidates.values())
            ]
            frontier = allocation.Frontier(candidates)
            self.assertEqual(frontier.sizes[0], min(map(allocation.total_bytes, every)))
            for size, loss in zip(frontier.sizes, frontier.losses, strict=True):
                least = min(
                    allocation.total_loss(s) for s in every if allocation.total_bytes(s) <= size
                )
                self.assertAllClose(loss, least, atol=1e-12)
                roomier = frontier.within(size + 7)
                self.assertLessEqual(allocation.total_bytes(roomier), size + 7)
                self.assertLessEqual(allocation.total_loss(roomier), least + 1e-12)
                for key, each in candidates.items():  # No upgrade of one weight still fits.
                    better = [roomier | {key: c} for c in each if c.loss < roomier[key].loss]
                    self.assertEmpty([a for a in better if allocation.total_bytes(a) <= size + 7])


if __name__ == "__main__":
    tf.test.main()
