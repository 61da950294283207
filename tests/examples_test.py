"""The examples run as they stand."""

from absl.testing import absltest, parameterized

from tests import helpers

LAST_WORDS = {
    "compress.py": "The packed file takes",
    "export.py": "LiteRT agrees",
    "fine_tune.py": "The values of hidden/kernel",
    "mirrored.py": "4 bits a weight",
    "workers.py": "On 2 replicas: accuracy 0.",
}


class ExamplesTest(parameterized.TestCase):
    @parameterized.parameters(
        path.name for path in sorted((helpers.ROOT / "examples").glob("*.py"))
    )
    def test_runs(self, name):
        launch = ["-m", "_weightbook_main", "launch", "-n2"] if name == "workers.py" else []
        script = helpers.ROOT / "examples" / name
        result = helpers.python(*launch, script, cwd=helpers.temp_dir(self))
        self.assertIn(LAST_WORDS[name], result.stdout.splitlines()[-1])


if __name__ == "__main__":
    absltest.main()
