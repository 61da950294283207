"""The TensorBoard callback."""

import collections
import pathlib

import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.conformance import models
from weightbook.clustering import ClusteringSummaries


class ClusteringSummariesTest(helpers.TestCase):
    @parameterized.parameters(
        ("epoch", 1, [3, 6]), ("batch", 1, [1, 2, 3, 4, 5, 6]), (2, 1, [2, 4, 6]), (4, 3, [6])
    )
    def test_histograms(self, frequency, steps_per_execution, steps):
        source, x = models.BY_NAME["mlp"].build()
        clustered, directory = wb.cluster_weights(source, 4), pathlib.Path(self.get_temp_dir())
        models.compiled(clustered, x, steps_per_execution=steps_per_execution)
        callback = ClusteringSummaries(directory, frequency)
        clustered.fit(x, models.targets(source, x), 4, 2, verbose=0, callbacks=[callback])

        written = collections.defaultdict(dict)
        for path in directory.glob("events.*"):
            for event in tf.compat.v1.train.summary_iterator(str(path)):
                for value in event.summary.value:
                    written[value.tag][event.step] = tf.make_ndarray(value.tensor)
        self.assertLen(written, 6)
        histograms = written["clustering/out/kernel/values"]
        self.assertEqual(list(histograms), steps)
        centroids = wb.clustering.codebooks(clustered)["out/kernel"].centroids
        self.assertAllClose(histograms[6][0, 0], centroids.min())
        self.assertEqual(histograms[6][:, 2].sum(), 48)

    def test_bad_arguments(self):
        with self.assertRaisesRegex(ValueError, "log_dir"):
            ClusteringSummaries("")
        with self.assertRaisesRegex(ValueError, "cluster_update_freq"):
            ClusteringSummaries("logs", 0)


if __name__ == "__main__":
    tf.test.main()
