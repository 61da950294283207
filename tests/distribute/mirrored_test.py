"""Runs `mirrored.py`. A process can set up its devices, and a MirroredStrategy, only once."""

from absl.testing import absltest, parameterized

from tests import helpers


class MirroredTest(parameterized.TestCase):
    @parameterized.parameters(2, 3)
    def test_replicas(self, replicas):
        if replicas == 2:
            helpers.skip_unless_all(self)
        result = helpers.python("-m", "tests.distribute.mirrored", env={"REPLICAS": str(replicas)})
        self.assertRegex(result.stderr, r"Ran [1-9]\d+ tests")


if __name__ == "__main__":
    absltest.main()
