"""The examples run as they stand."""

from absl.testing import absltest, parameterized

from tests import helpers

EXAMPLES = helpers.ROOT / "examples"
LAUNCHED = "movielens_fit.py", "workers.py"
LAST_WORDS = {
    "compress.py": "The packed file takes",
    "export.py": "LiteRT agrees",
    "fine_tune.py": "The values of hidden/kernel",
    "mirrored.py": "4 bits a weight",
    "movielens_fit.py": "test RMSE 1.0",
    "movielens_loop.py": "test RMSE 1.0",
    "workers.py": "On 2 replicas: accuracy 0.",
}


class ExamplesTest(parameterized.TestCase):
    @parameterized.parameters(path.name for path in sorted(EXAMPLES.glob("[!_]*.py")))
    def test_runs(self, name):
        self.check(name, launched=name in LAUNCHED)

    @parameterized.parameters("movielens_fit.py", "movielens_loop.py")
    def test_runs_the_other_way_too(self, name):
        helpers.skip_unless_all(self)
        self.check(name, launched=name not in LAUNCHED)

    def check(self, name, launched):
        launch = ["-m", "_weightbook_main", "launch", "-n2"] if launched else []
        small = ["--ratings=4000", "--epochs=2"] if name.startswith("movielens") else []
        env = {"TESTS_IMPORT": "pandas"} if small else {}
        script = EXAMPLES / name
        result = helpers.python(*launch, script, *small, cwd=helpers.temp_dir(self), env=env)
        self.assertIn(LAST_WORDS[name], result.stdout.splitlines()[-1])


if __name__ == "__main__":
    absltest.main()
