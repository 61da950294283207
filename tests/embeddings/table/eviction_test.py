"""Which keys a table admits, and which it evicts."""

from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import (
    DynamicEmbedding,
)
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._table import eviction


class AdmissionAndEvictionTest(support.TestCase):
    @helpers.quick
    def test_a_key_is_admitted_in_its_nth_step(self):
        layer, optimizer = DynamicEmbedding(1, admit_after=3, initializer="zeros"), support.sgd()
        for ids, admitted in ([1, 1, 1, 2], []), ([1, 2, 3], []), ([1, 3], [1]), ([2, 1], [1, 2]):
            support.step(layer, optimizer, ids)
            self.assertEqual(layer.items()[0].tolist(), admitted)
        self.assertAllEqual(layer([1, 2, 3]), [[-2], [-1], [0]])

    @parameterized.parameters(("age", 1), ("frequency", 1), ("frequency", 2))
    def test_eviction_drops_the_oldest_or_rarest_keys(self, rule, admit_after):
        layer = DynamicEmbedding(
            1, max_size=64, eviction=rule, admit_after=admit_after, initializer="zeros"
        )
        optimizer, rng, usage, evictions = support.sgd(), np.random.default_rng(0), {}, 0
        halvings = 0
        step = tf.function(lambda ids: support.step(layer, optimizer, ids), autograph=False)
        for number in range(60):
            ids = rng.zipf(1.1, 24) % 150
            step(tf.constant(ids))
            for key in set(ids.tolist()):
                count, _, moved = usage.get(key, (0, 0, 0))
                moved += (ids == key).sum() * (moved > 0 or count + 1 >= admit_after)
                usage[key] = count + 1, number, moved
            admitted = {key for key, (*_, moved) in usage.items() if moved}
            keys, values = layer.items()
            self.assertContainsSubset(keys.tolist(), admitted)
            self.assertLen(keys, 62 if len(admitted) > 64 else len(admitted))
            # An evicted key starts again, with its first row.
            self.assertAllEqual(values[:, 0], [-usage[key][2] for key in keys])
            rank = {key: usage[key][:2][:: -1 if rule == "age" else 1] for key in admitted}
            for key in admitted - set(keys.tolist()):
                self.assertLessEqual(rank[key], min(rank[kept] for kept in keys))
                evictions += bool(usage.pop(key))
            if rule == "frequency" and evictions // 64 > halvings:
                halvings += 1
                usage |= {k: (usage[k][0] // 2, *usage[k][1:]) for k in keys.tolist()}
        self.assertGreater(evictions, 20)

    def test_newly_popular_keys_take_the_place_of_those_that_were(self):
        layer, optimizer = DynamicEmbedding(1, max_size=16, eviction="frequency"), support.sgd()
        for ids in [np.arange(16)] * 50 + [np.arange(100, 108)] * 20:
            support.step(layer, optimizer, ids)
        self.assertContainsSubset(range(100, 108), layer.items()[0].tolist())

    @parameterized.parameters((3, 2), (100, 1))
    def test_a_key_expires_after_exactly_max_age_steps(self, max_age, admit_after):
        def make():
            return DynamicEmbedding(1, max_age=max_age, admit_after=admit_after)

        layer, optimizer, rng, seen = make(), support.sgd(), np.random.default_rng(0), {}
        for step in range(2 * max_age + 20):
            if step == max_age + 4:  # Between two scans.
                weights, layer = layer.get_weights(), make()
                layer.set_weights(weights)
            support.step(layer, optimizer, ids := rng.integers(3 * max_age, size=3))
            seen |= {key: (seen.get(key, [0])[0] + 1, step) for key in set(ids.tolist())}
            seen = {key: usage for key, usage in seen.items() if step - usage[1] < max_age}
            expected = sorted(key for key, (count, _) in seen.items() if count >= admit_after)
            self.assertEqual(layer.items()[0].tolist(), expected)

    def test_the_keys_that_wait_are_limited_too(self):
        layer = DynamicEmbedding(1, max_size=2, admit_after=2)
        support.step(layer, support.sgd(), np.arange(100))
        self.assertEqual(table_of(layer).stores["waiting"].size, 8)

    @helpers.quick
    def test_a_new_rule_needs_only_an_entry_in_rules(self):
        with mock.patch.dict(eviction.RULES, newest=lambda counts, last_steps: -last_steps):
            layer, optimizer = DynamicEmbedding(1, max_size=2, eviction="newest"), support.sgd()
            for key in 5, 6, 7:
                support.step(layer, optimizer, [key])
        self.assertEqual(layer.items()[0].tolist(), [5, 6])


if __name__ == "__main__":
    absltest.main()
