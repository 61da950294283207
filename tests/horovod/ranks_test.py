"""Runs the suites of Horovod's modules on real ranks, which Open MPI's mpirun starts."""

from absl.testing import absltest

from tests import suites
from tests.distribute import mpi

_TESTS = suites.tests_in("tests.horovod.programs.collectives", "tests.horovod.programs.training")


class _Ranks(suites.Suite):
    first = ("tests.horovod.programs.common",)

    @classmethod
    def launcher(cls):
        # Without Open MPI the suites still run. `.ci/run` installs it.
        return mpi.open_mpi(cls.count) or mpi.weightbook_launch(cls.count)

    @classmethod
    def environment(cls, folder):
        return {"WEIGHTBOOK_TIMEOUT": "120"}


class TwoRanksTest(_Ranks, tests=_TESTS):
    count = 2


class ThreeRanksTest(_Ranks, tests=_TESTS):
    count = 3


if __name__ == "__main__":
    absltest.main()
