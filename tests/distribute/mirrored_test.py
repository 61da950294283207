"""Runs `programs/mirrored.py`, since a process can set up its devices only once."""

from absl.testing import absltest, parameterized

from tests import helpers
from tests.distribute import results

_MODULE = "tests.distribute.programs.mirrored"


class MirroredTest(parameterized.TestCase):
    @parameterized.parameters(2, 3)
    def test_replicas(self, replicas):
        if replicas == 3:
            helpers.skip_unless_all(self)
        xml_file = helpers.temp_dir(self) / "results.xml"
        env = {"REPLICAS": str(replicas), "XML_OUTPUT_FILE": str(xml_file)}
        helpers.python("-m", _MODULE, env=env)
        results.assert_passed(self, xml_file, results.tests_in(_MODULE))


if __name__ == "__main__":
    absltest.main()
