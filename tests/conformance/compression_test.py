"""Every model through `compress`, and back from its packed file."""

import keras
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models


@parameterized.named_parameters(*models.NAMED)
class CompressionTest(helpers.TestCase):
    def test_it_beats_plain_clustering_and_is_saved_exactly(self, case):
        model, x = case.build()
        overrides = {case.keys[0]: {"bits": 3, "granularity": "group"}}
        clustered = wb.compress(
            model, bits=3, calibration_data=x, overrides=overrides, batch_size=6, tuning_steps=3
        )
        self.assertCountEqual(wb.clustering.codebooks(clustered), case.keys)
        self.assertSameBits(model, case.build()[0])
        path = helpers.temp_dir(self) / "model.safetensors"
        wb.export.save_packed(clustered, path)
        loaded = wb.export.load_packed(path)
        self.assertSameBits(loaded, wb.strip_clustering(clustered))

        def error(other):
            pairs = zip(*map(keras.tree.flatten, (model(x), other(x))), strict=True)
            return sum(float(tf.norm(a - b) / tf.norm(a)) for a, b in pairs)

        plain = error(wb.strip_clustering(wb.cluster_weights(model, 8)))
        # The one kernel of "traced" is read inside a loop, so it is not compensated.
        self.assertLess(error(loaded), plain * (1.1 if case.name == "traced" else 1))


if __name__ == "__main__":
    tf.test.main()
