"""Every model through `compress`, and back from its packed file."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models


@parameterized.named_parameters(*models.NAMED)
class CompressionTest(helpers.TestCase):
    def test_it_beats_plain_clustering_on_new_inputs_and_is_saved_exactly(self, case):
        model, _ = case.build()
        rng = np.random.default_rng(1)

        def inputs(batches):
            parts = [case.inputs(rng) for _ in range(batches)]
            return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

        x, unseen = inputs(16), inputs(16)
        overrides = {case.keys[0]: {"bits": 3, "granularity": "group"}}
        clustered = wb.compress(
            model, bits=3, calibration_data=x, overrides=overrides, tuning_steps=3
        )
        self.assertCountEqual(wb.clustering.codebooks(clustered), case.keys)
        self.assertSameBits(model, case.build()[0])
        path = helpers.temp_dir(self) / "model.safetensors"
        wb.export.save_packed(clustered, path)
        loaded = wb.export.load_packed(path)
        self.assertSameBits(loaded, wb.strip_clustering(clustered))

        def error(other):
            pairs = zip(*map(keras.tree.flatten, (model(unseen), other(unseen))), strict=True)
            return sum(float(tf.norm(a - b) / tf.norm(a)) for a, b in pairs)

        plain = error(wb.strip_clustering(wb.cluster_weights(model, 8)))
        # The one kernel of "traced" is read inside a loop, so it is not compensated.
        self.assertLess(error(loaded), plain * (1.1 if case.name == "traced" else 1))


if __name__ == "__main__":
    tf.test.main()
