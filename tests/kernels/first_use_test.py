"""The problems that a kernel is tried on. `stand_in_gpu_cases.py` runs the trials themselves."""

import math

import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook.kernels import _first_use
from weightbook.kernels._triton import calls, jobs


def kernels_of(launches):
    return [(call.kernel, [x.dtype.name for x in (*ins, *outs)]) for call, ins, outs in launches]


@helpers.quick
class ShrinkingTest(absltest.TestCase):
    def test_a_large_weight_is_tried_on_few_values_with_its_own_kernels(self):
        rng, sizes = np.random.default_rng(0), []
        for _ in range(40):
            rows, columns = map(int, rng.integers(3000, 30_000, 2))
            layout = [(1, 1, rows * columns), (rows, columns, 1), (1, rows, columns)][rows % 3]
            values, k = tf.TensorSpec(layout), int(rng.choice([4, 16, 256]))
            for job, second, options in (
                (jobs.snap, tf.TensorSpec([layout[1], k]), {"gather": True}),
                (jobs.centroid_gradient, tf.TensorSpec(layout, tf.uint8), {"k": k}),
            ):
                trial = _first_use._Trial(job, (values, second), options)
                trial.shrink()
                small, own, tried = trial.specs(trial.sizes), *(calls.Recorder() for _ in "ab")
                job(own, values, second, **options)
                job(tried, *small, **options)
                self.assertEqual(kernels_of(tried), kernels_of(own))
                sizes.append(math.prod(small[0].shape))
        self.assertLess(np.median(sizes), 2**20, sorted(sizes))


if __name__ == "__main__":
    absltest.main()
