"""The package as a user installs and imports it."""

import shutil
import zipfile

from absl.testing import absltest

from tests import helpers

_USE = """
import os, keras, tensorflow
before = dict(os.environ)
import weightbook, _weightbook_launch, _weightbook_main
from weightbook.cli import _fashion
assert dict(os.environ) == before
assert all(hasattr(weightbook, name) for name in weightbook.__all__)
print(weightbook.__file__, _weightbook_main.__file__, len(_fashion.load()[0][0]), sep="\\n")
"""


class PackageTest(absltest.TestCase):
    def test_the_wheel_works_outside_the_checkout(self):
        directory = helpers.temp_dir(self)
        source, site = directory / "source", directory / "site"
        shutil.copytree(helpers.ROOT / "weightbook", source / "weightbook")
        modules = "_weightbook_launch.py", "_weightbook_main.py"
        for name in *modules, "pyproject.toml", "setup.py", "README.md", "LICENSE":
            shutil.copy(helpers.ROOT / name, source)
        helpers.python("-m", "build", "--wheel", "--no-isolation", "-o", directory, cwd=source)

        (wheel,) = directory.glob("weightbook-*-py3-none-any.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        for name in "py.typed", "embeddings/dynamic_tables.txt":
            self.assertTrue((site / "weightbook" / name).exists())
        result = helpers.python("-c", _USE, cwd=site, env={"PYTHONPATH": str(site)})
        self.assertEqual(
            result.stdout.splitlines(),
            [str(site / "weightbook" / "__init__.py"), str(site / "_weightbook_main.py"), "5400"],
        )


if __name__ == "__main__":
    absltest.main()
