"""Runs `programs/mirrored.py`, since a process can set up its devices only once."""

from absl.testing import absltest

from tests import suites

_TESTS = suites.tests_in("tests.distribute.programs.mirrored")


class TwoReplicasTest(suites.Suite, tests=_TESTS):
    @classmethod
    def environment(cls, folder):
        return {"REPLICAS": "2"}


class ThreeReplicasTest(suites.Suite, tests=_TESTS):
    @classmethod
    def environment(cls, folder):
        return {"REPLICAS": "3"}


if __name__ == "__main__":
    absltest.main()
