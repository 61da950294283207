"""What `broadcast_object` can send."""

import argparse
import collections
import pathlib

import ml_dtypes
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook.distribute._collectives import plain_data

LEAVES = [
    *(None, True, 2**80, -0.0, float("inf"), "", "é\n\udc80", "list", b"", b"\n\xff"),
    *(pathlib.Path("a/b"), np.float16(1.5), np.int8(-3), np.str_("x"), np.datetime64("2020-01-02")),
    *(np.zeros((0, 3)), np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["a", "bc"])),
    *(np.ones(2, ml_dtypes.bfloat16), np.array([b"a", None], object), np.array(True)),
]


def random_value(rng, depth):
    if depth == 0:
        return LEAVES[rng.integers(len(LEAVES))]
    items = [random_value(rng, rng.integers(depth)) for _ in range(rng.integers(4))]
    named = {f"key{i}": item for i, item in enumerate(items)}
    keyed = {(i, frozenset([None])): item for i, item in enumerate(items)}
    containers = items, tuple(items), keyed, collections.OrderedDict(named), {len(items)}
    return (*containers, argparse.Namespace(**named))[rng.integers(6)]


def round_trip(value):
    return plain_data.decode(plain_data.encode(value))


@helpers.quick
class PlainDataTest(helpers.TestCase):
    def test_values_come_back_with_their_types(self):
        rng = np.random.default_rng(0)
        for value in *LEAVES, *(random_value(rng, 4) for _ in range(200)):
            self.assertEqual(repr(round_trip(value)), repr(value))
        self.assertTrue(round_trip(np.ones(2)).flags.writeable)

    def test_tensors_and_variables_come_back_as_tensors(self):
        for value in tf.constant(["a", "b"]), tf.constant("a"), tf.Variable([1], dtype=tf.int8):
            self.assertIsInstance(result := round_trip(value), tf.Tensor)
            self.assertEqual(result.dtype, value.dtype)
            self.assertAllEqual(result, value)

    @parameterized.parameters(
        ([len], "builtin_function_or_method"),
        (collections.Counter("ab"), "Counter"),
        (np.array([object()]), "object"),
        (np.ma.masked_array([1]), "MaskedArray"),
    )
    def test_anything_else_is_refused(self, value, name):
        self.assertRaisesRegex(ValueError, f"A {name} cannot be sent", plain_data.encode, value)

    def test_a_list_that_contains_itself_is_refused(self):
        value = []
        value.append(value)
        self.assertRaisesRegex(ValueError, "contains itself", plain_data.encode, value)


if __name__ == "__main__":
    tf.test.main()
