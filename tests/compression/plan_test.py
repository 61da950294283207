"""Plans: printed, saved, edited and used again."""

import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.compression import subjects
from weightbook.compression import Choice, Plan, plan_of


@helpers.quick
class PlanTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.path = helpers.temp_dir(self) / "plan.json"

    def test_editing(self):
        model = subjects.mlp()
        plan = plan_of(wb.compress(model, bits=3))
        self.assertRegex(str(plan), r"hidden/kernel +3  [a-z]+ +0\.\d+\n")
        plan["hidden/kernel"], plan["out/kernel"] = {"bits": 2.25}, None
        plan["hidden/bias"] = Choice(1)
        plan.save(self.path)
        self.assertEqual(Plan.load(self.path), plan)
        books = wb.clustering.codebooks(wb.compress(model, plan=self.path))
        self.assertCountEqual(books, ["hidden/kernel", "hidden/bias"])
        parts = books["hidden/kernel"].grouping.parts()
        self.assertEqual(sum(bits * len(channels) for bits, channels in parts), 2.25 * 96)

    def test_it_fits_a_model_whose_layers_keras_numbered_differently(self):
        first, second = (
            helpers.sequential((40,), layers.Dense(40), layers.Dense(30)) for _ in "12"
        )
        plan = plan_of(wb.compress(first, bits=2, overrides={first.layers[1].name: {"bits": 5}}))
        again = plan_of(wb.compress(second, plan=dict(list(plan.items())[::-1])))
        self.assertEqual([choice.bits for choice in again.values()], [2, 5])

    @parameterized.parameters("utf-8-sig", "utf-16")
    def test_a_file_as_windows_editors_save_it(self, encoding):
        text = '{"version": 1,\r\n"weights": {"é/kernel": {"bits": 4.0}}}'
        self.path.write_bytes(text.encode(encoding))
        self.assertEqual(Plan.load(self.path), {"é/kernel": Choice(4)})

    @parameterized.parameters(
        ('{"version": 1, "weights": {},}', "line 1 column"),
        ("[]", 'no "weights"'),
        ('{"weights": {}}', 'needs "version": 3'),
        ('{"version": 4, "weights": {}}', "Upgrade weightbook"),
        ('{"version": 1, "weights": {"a": null, "a": null}}', "a is there twice"),
        ('{"version": 1, "weights": {"a": 4}}', "plan for a: give the bits"),
        ('{"version": 1, "weights": {"a": {"bits": "4"}}}', "bits must be a number"),
        ('{"version": 1, "weights": {"a": {"bits": 4, "granularity": "row"}}}', "one of tensor"),
        ('{"version": 1, "weights": {"a": {"bits": 2.5, "granularity": "group"}}}', "'mixed'"),
    )
    def test_bad_files(self, text, message):
        self.path.write_text(text)
        with self.assertRaisesRegex(ValueError, f"plan.json cannot be read.*{message}"):
            Plan.load(self.path)

    def test_a_model_from_cluster_weights_has_no_plan(self):
        with self.assertRaisesRegex(ValueError, "has no plan"):
            plan_of(wb.cluster_weights(subjects.mlp(), 4))


if __name__ == "__main__":
    tf.test.main()
