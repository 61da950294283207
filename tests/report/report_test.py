"""The summary of a model's weights, and the page that shows it."""

import dataclasses
import html.parser
from unittest import mock

import numpy as np
import safetensors.numpy
from absl.testing import absltest

from tests import helpers
from tests.codebooks.examples import KINDS, random_codebook, reference_values
from weightbook import _packed_file, _report

STORED = str(helpers.ROOT / "tests/formats/compressed_v1/model.safetensors")


class Page(html.parser.HTMLParser):
    def __init__(self, summary):
        super().__init__()
        self.tags, self.labels, self.text = [], [], ""
        self.feed(_report.render_page(summary))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.labels += [value for name, value in attributes if name == "aria-label"]

    def handle_data(self, data):
        self.text += data


@helpers.quick
class ReportTest(absltest.TestCase):
    def test_each_tensor_is_read_once_and_counted(self):
        read = _packed_file.PackedReader._tensor
        with mock.patch.object(_packed_file.PackedReader, "_tensor", autospec=True) as spy:
            spy.side_effect = read
            summary = _report.summary_of_packed_file(STORED)
        tensors = safetensors.numpy.load_file(STORED)
        names = [call.args[1] for call in spy.call_args_list]
        self.assertCountEqual([*names, "manifest.crc32"], tensors)
        self.assertEqual(summary.bytes, sum(t.nbytes for n, t in tensors.items() if ":" in n))
        self.assertEqual((summary.rows[0].key, summary.rows[0].bits), ("embed/embeddings", 2.5))

    def test_names_from_a_file_stay_text(self):
        summary, name = _report.summary_of_packed_file(STORED), '"><script>{{ 1 + 1 }}&amp;'
        rows = [dataclasses.replace(summary.rows[0], key=name), *summary.rows[1:]]
        page = Page(dataclasses.replace(summary, name=name, rows=rows))
        self.assertEqual(page.tags, Page(summary).tags)
        self.assertIn(f"Histogram of {name}", page.labels)
        # The title, the heading, the caption and three tables.
        self.assertEqual(page.text.count(name), 6)

    def test_a_page_with_nothing_to_draw(self):
        rows = [_report.Row.of("bias", np.zeros(3), 24, {})]
        curve = _report.Curve("error", [(10, 0.0)], 10, 0.0, is_measured=False)
        page = Page(_report.Summary("plain", 100, rows, curve))
        self.assertNotIn("svg", page.tags)
        self.assertIn("No size loses anything.", page.text)
        self.assertIn("No weight is clustered.", page.text)

    def test_the_error_and_histogram_of_a_weight(self):
        for kind in KINDS:
            book = random_codebook(kind, 0, ["float32"], (20, 30))
            latent = reference_values(book) + 0.1 * helpers.normal(20, 30)
            found = _report.weight_statistics(latent, book, has_latent=True)
            error = np.linalg.norm(latent - reference_values(book)) / np.linalg.norm(latent)
            np.testing.assert_allclose(found["error"], error, rtol=1e-3)
            counts, _ = np.histogram(latent.astype("f8"), 48)
            self.assertEqual(found["histogram"]["counts"], counts.tolist())
            self.assertIsNone(_report.weight_statistics(latent, book, has_latent=False)["error"])


if __name__ == "__main__":
    absltest.main()
