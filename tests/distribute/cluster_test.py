"""Runs the suites that need a cluster: real workers on loopback, replicas, and both at once."""

import re

from absl.testing import absltest, parameterized

from tests import helpers

_SUITES = """
from tests.distribute import cluster
from tests.distribute.collectives import CollectivesTest
from tests.distribute.training import TrainingTest
from tests.embeddings.distributed import TablesTest
cluster.main()
"""
_UNEVEN = "TrainingTest.test_a_clustered_model_needs_no_call"
_RESUMED = "TablesTest.test_a_custom_loop_resumes_from_one_device"


class ClusterTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("two_workers_of_two_replicas", 2, 2, []),
        ("three_workers", 3, 1, ["CollectivesTest", _UNEVEN, _RESUMED]),
        ("tables_on_three_replicas", 1, 3, ["TablesTest"]),
        ("three_replicas", 1, 3, []),
    )
    def test_suites(self, workers, replicas, only):
        if workers == 1 and not only:
            helpers.skip_unless_all(self)
        folder = helpers.temp_dir(self)
        (script := folder / "suites.py").write_text(_SUITES)
        env = {"REPLICAS": str(replicas), "SHARED": str(folder)}
        if workers == 1:
            result = helpers.python(script, *only, env=env)
        else:
            result = helpers.weightbook(
                "launch", "-n", workers, "--timeout=120", script, *only, env=env
            )
        count = "4" if only == ["TablesTest"] else r"[2-9]\d"
        self.assertLen(re.findall(rf"Ran {count} tests", result.stderr), workers)


if __name__ == "__main__":
    absltest.main()
