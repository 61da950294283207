"""Runs the suites that need a cluster: real workers on loopback, replicas, and both at once."""

from absl.testing import absltest, parameterized

from tests import helpers
from tests.distribute import results

_MODULES = {
    "CollectivesTest": "tests.distribute.programs.collectives",
    "TrainingTest": "tests.distribute.programs.training",
    "CouplingTest": "tests.distribute.programs.coupling",
    "TablesTest": "tests.embeddings.distributed",
    "GuardsTest": "tests.distribute.programs.guards",
}
_UNEVEN_SHARES = "TrainingTest.test_a_clustered_model_needs_no_call"
_RESUMED_TABLES = "TablesTest.test_a_custom_loop_resumes_from_one_device"
_EXCHANGE = "CollectivesTest.test_an_exchange_delivers_arrays_and_returns_answers"
# With two workers, a wrong order of the others could not show.
_IN_THE_WORKERS_ORDER = (
    "CollectivesTest.test_adasum",
    "CollectivesTest.test_allgather_and_broadcast",
    "CollectivesTest.test_alltoall",
    "CollectivesTest.test_grouped_with_none_and_several_slices",
    "CollectivesTest.test_reducescatter",
)
# The other tests of this class need only replicas, which are quicker.
_COUPLED_ACROSS_WORKERS = (
    "CouplingTest.test_whole_batches_are_joined_from_each_workers_own",
    "CouplingTest.test_tables_are_rehearsed_without_a_trace",
    "CouplingTest.test_a_model_with_our_layers_must_be_prepared",
)
_NEED_WORKERS = (
    _EXCHANGE,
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
        # Each of those tests has a case for each mode, and its name ends in that case's number.
        names = [c + n for c in chosen for n in ("01" if c in _IN_THE_WORKERS_ORDER else [""])]
        if workers == 1:
            helpers.python(script, *names, env=env)
        else:
            helpers.weightbook("launch", "-n", workers, "--timeout=120", script, *names, env=env)

        defined = [test for name in classes for test in results.tests_in(_MODULES[name])]
        expected = [test for test in defined if test in chosen or test.partition(".")[0] in chosen]
        skipped = _NEED_WORKERS if workers == 1 else ()
        for worker in range(workers):
            results.assert_passed(self, folder / f"results-{worker}.xml", expected, skipped)

    @helpers.quick
    def test_fit_on_two_workers(self):
        self.run_suites(2, 1, [_UNEVEN_SHARES])

    def test_everything_on_two_workers_of_two_replicas(self):
        suites = [name for name in _MODULES if name != "CouplingTest"]
        self.run_suites(2, 2, [*suites, *_COUPLED_ACROSS_WORKERS])

    def test_three_workers(self):
        self.run_suites(3, 1, [*_IN_THE_WORKERS_ORDER, _EXCHANGE, _RESUMED_TABLES])

    def test_tables_and_coupling_on_three_replicas(self):
        self.run_suites(1, 3, [_RESUMED_TABLES, "CouplingTest"])

    @parameterized.parameters((3, 1), (1, 3))
    def test_everything_on_three(self, workers, replicas):
        helpers.skip_unless_all(self)
        suites = [name for name in _MODULES if workers > 1 or name != "GuardsTest"]
        self.run_suites(workers, replicas, suites)


if __name__ == "__main__":
    absltest.main()
