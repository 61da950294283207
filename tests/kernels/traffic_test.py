"""The bytes that the Triton kernels move, against the least possible. This needs no Triton."""

import numpy as np
from absl.testing import absltest

from tests import helpers
from weightbook._base import packing
from weightbook.kernels._selfcheck import launches
from weightbook.kernels._selfcheck.problems import Problem


def array(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def random_problems(rng):
    """Each job on a weight that has at least four values for each centroid."""
    k, dtype = int(2 ** rng.uniform(1, 16)), str(rng.choice(["float32", "float16"]))
    channels, members = int(2 ** rng.uniform(0, 15)), int(4 * k * 2 ** rng.uniform(0, 8)) // 2 * 2
    layouts = (1, 1, members), (1, channels, members), (members, channels, 1)
    layout = [*layouts, (2, channels, members // 2)][rng.integers(4)]
    values, indices = array(layout, dtype), array(layout, packing.index_type(k))
    codebooks, label = array((layout[1], k), dtype), f"{layout} {dtype}, k={k}"
    yield Problem("gather_centroids", label, (indices, codebooks))
    yield Problem("centroid_gradient", label, (values, indices), {"k": k})
    if dtype == "float32" and members >= 8 * k:
        yield Problem("snap", label, (values, codebooks), {"gather": True})
    if dtype == "float32" and k <= 256 and layout[1] >= 16:
        # In groups, even a channel with fewer values than centroids costs no more.
        layout = (max(16, layout[0] // 16), layout[1], layout[2])
        values, indices = array(layout, dtype), array(layout, "uint8")
        grouping, codebooks = (array(layout[1], "i8"), array(layout[1], "f4")), array((2, k), dtype)
        yield Problem("snap", label, (values, codebooks, *grouping), {"gather": True})
        options = {"count": 2, "k": k}
        yield Problem("centroid_gradient_in_groups", label, (values, indices, *grouping), options)


@helpers.quick
class TrafficTest(absltest.TestCase):
    def test_no_job_moves_over_half_as_much_again(self):
        rng = np.random.default_rng(0)
        for _ in range(2000):
            for problem in random_problems(rng):
                ratio = launches.bytes_moved(problem) / launches.least_bytes(problem)
                self.assertBetween(ratio, 1, 1.5, problem.description)

    def test_the_count_includes_the_partial_sums(self):
        operands = array((1, 1, 2**20), "float32"), array((1, 1, 2**20), "uint8")
        problem = Problem("centroid_gradient", "", operands, {"k": 16})
        parts = launches.of(problem)[0].call.grid[2]
        self.assertGreater(parts, 1)
        self.assertEqual(launches.least_bytes(problem), 5 * 2**20 + 64)
        self.assertEqual(launches.bytes_moved(problem), 5 * 2**20 + 64 + 2 * 64 * parts)


if __name__ == "__main__":
    absltest.main()
