"""Runs the suites of Horovod's modules on real ranks, which Open MPI's mpirun starts."""

from absl.testing import absltest, parameterized

from tests import helpers
from tests.distribute import mpi, results

_MODULES = {
    "CollectivesTest": "tests.horovod.programs.collectives",
    "TrainingTest": "tests.horovod.programs.training",
}


class RanksTest(parameterized.TestCase):
    @parameterized.parameters(2, 3)
    def test_everything(self, ranks):
        if ranks == 3:
            helpers.skip_unless_all(self)
        folder = helpers.temp_dir(self)
        imports = "".join(f"from {module} import {name}\n" for name, module in _MODULES.items())
        script = folder / "suites.py"
        script.write_text(f"from tests.horovod.programs import common\n{imports}common.main()\n")
        # Without Open MPI the suites still run. `.ci/run` installs it.
        launcher = mpi.open_mpi(ranks) or mpi.weightbook_launch(ranks)
        helpers.run(*launcher, script, env={"SHARED": str(folder), "WEIGHTBOOK_TIMEOUT": "120"})

        expected = [test for module in _MODULES.values() for test in results.tests_in(module)]
        for rank in range(ranks):
            results.assert_passed(self, folder / f"results-{rank}.xml", expected)


if __name__ == "__main__":
    absltest.main()
