"""Runs the suites that need a cluster: real workers on loopback, replicas, and both at once."""

from absl.testing import absltest, parameterized

from tests import helpers
from tests.distribute import results

_MODULES = {
    "CollectivesTest": "tests.distribute.programs.collectives",
    "TrainingTest": "tests.distribute.programs.training",
    "TablesTest": "tests.embeddings.distributed",
}
_UNEVEN_SHARES = "TrainingTest.test_a_clustered_model_needs_no_call"
_RESUMED_TABLES = "TablesTest.test_a_custom_loop_resumes_from_one_device"
_NEED_WORKERS = (
    "CollectivesTest.test_a_part_exchange_delivers_words_and_returns_answers",
    "TrainingTest.test_a_step_exchanges_the_gradients_and_no_index",
)


class ClusterTest(parameterized.TestCase):
    def run_suites(self, workers, replicas, chosen):
        """Runs the chosen classes and methods, and checks that each passed on every worker."""
        folder, classes = helpers.temp_dir(self), sorted({c.partition(".")[0] for c in chosen})
        imports = "".join(f"from {_MODULES[name]} import {name}\n" for name in classes)
        script = folder / "suites.py"
        script.write_text(f"from tests.distribute import cluster\n{imports}cluster.main()\n")
        env = {"REPLICAS": str(replicas), "SHARED": str(folder)}
        if workers == 1:
            helpers.python(script, *chosen, env=env)
        else:
            helpers.weightbook("launch", "-n", workers, "--timeout=120", script, *chosen, env=env)

        defined = [test for name in classes for test in results.tests_in(_MODULES[name])]
        expected = [test for test in defined if test in chosen or test.partition(".")[0] in chosen]
        skipped = _NEED_WORKERS if workers == 1 else ()
        for worker in range(workers):
            results.assert_passed(self, folder / f"results-{worker}.xml", expected, skipped)

    @helpers.quick
    def test_fit_on_two_workers(self):
        self.run_suites(2, 1, [_UNEVEN_SHARES])

    def test_everything_on_two_workers_of_two_replicas(self):
        self.run_suites(2, 2, [*_MODULES])

    def test_three_workers(self):
        self.run_suites(3, 1, ["CollectivesTest", _UNEVEN_SHARES, _RESUMED_TABLES])

    def test_tables_on_three_replicas(self):
        self.run_suites(1, 3, ["TablesTest"])

    def test_everything_on_three_replicas(self):
        helpers.skip_unless_all(self)
        self.run_suites(1, 3, [*_MODULES])


if __name__ == "__main__":
    absltest.main()
