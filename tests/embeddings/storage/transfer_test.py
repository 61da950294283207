"""Moving rows into a table reads and searches no more than it must."""

from unittest import mock

import numpy as np
from absl.testing import absltest

from tests import helpers
from tests.embeddings import support
from weightbook.embeddings import (
    DynamicEmbedding,
    _loops,
)
from weightbook.embeddings._layers.dynamic import table_of
from weightbook.embeddings._storage import schema, transfer


def table_with(keys, **options):
    layer = DynamicEmbedding(1, **options)
    layer.assign(keys, np.reshape(keys, (-1, 1)))
    return layer, table_of(layer)


@helpers.quick
class TransferTest(support.TestCase):
    def test_put_updates_old_keys_and_adds_new_ones_with_one_search(self):
        layer, table = table_with([1, 2])
        columns = {"keys": np.array([3, 2, 3]), "values": np.array([[5.0], [6.0], [7.0]])}
        search = _loops.index.find_or_number
        with mock.patch.object(_loops.index, "find_or_number", wraps=search) as find:
            transfer.put(table, "rows", columns)
        find.assert_called_once()
        self.assertAllEqual(layer.items()[1], [[1], [6], [7]])

    def test_put_can_leave_new_keys_out(self):
        layer, table = table_with([1, 2])
        columns = {"keys": np.array([3, 2]), "values": np.array([[5.0], [6.0]])}
        transfer.put(table, "rows", columns, add_keys=False)
        self.assertAllEqual(layer.items()[1], [[1], [6]])

    def test_a_copy_reads_each_part_once_and_allocates_its_exact_size(self):
        layer, source = table_with(np.arange(100), admit_after=2)
        support.step(layer, support.sgd(), [-1, -2])
        copy, target = table_with([-5], admit_after=2)
        with mock.patch.object(transfer, "own_chunks", wraps=transfer.own_chunks) as own_chunks:
            transfer.copy(source, target)
        self.assertEqual(own_chunks.call_count, 2)
        self.assertSameTable(layer, copy)
        self.assertCountEqual(target.stores["waiting"]["keys"], [-1, -2])
        self.assertLen(target.rows.columns["values"].array, 100)

    def test_replacing_rows_reads_once_to_check_and_once_to_load(self):
        layer, table = table_with([1, 2], admit_after=2)
        chunk = "rows", {"keys": np.array([2, 3]), "values": np.array([[8.0], [9.0]])}
        chunks = mock.Mock(return_value=[chunk])
        stored = schema.StoredTable("test", transfer.header_of(table), chunks)
        transfer.replace_rows(table, stored)
        self.assertEqual(chunks.call_count, 2)
        self.assertEqual([x.tolist() for x in layer.items()], [[2, 3], [[8], [9]]])

    def test_damage_in_the_last_chunk_changes_nothing(self):
        def chunks():
            yield "rows", {"keys": np.array([3]), "values": np.array([[9.0]])}
            raise ValueError("damaged")

        layer, table = table_with([1, 2])
        for replace in transfer.replace, transfer.replace_rows:
            with self.assertRaisesRegex(ValueError, "damaged"):
                replace(table, schema.StoredTable("test", transfer.header_of(table), chunks))
            self.assertAllEqual(layer.items()[1], [[1], [2]])


if __name__ == "__main__":
    absltest.main()
