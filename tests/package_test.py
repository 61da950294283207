"""The package as a user installs and imports it."""

import re
import shutil
import zipfile

from absl.testing import absltest
from packaging.version import Version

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


def _files(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(folder) for path in files}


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
        self.assertEqual(_files(site / "weightbook"), _files(source / "weightbook"))
        result = helpers.python("-c", _USE, cwd=site, env={"PYTHONPATH": str(site)})
        self.assertEqual(
            result.stdout.splitlines(),
            [str(site / "weightbook" / "__init__.py"), str(site / "_weightbook_main.py"), "5400"],
        )

    @helpers.quick
    def test_each_lower_bound_is_among_the_oldest_versions_that_ci_installs(self):
        pyproject = (helpers.ROOT / "pyproject.toml").read_text("utf-8")
        oldest = (helpers.ROOT / "constraints-oldest.txt").read_text("utf-8")
        pinned = dict(re.findall(r"(?m)^([\w-]+)==([\w.]+)", oldest))
        # This leaves out the extra `gpu` and what follows it, which that environment lacks.
        required = pyproject[pyproject.index("\ndependencies = ") : pyproject.index("\ngpu = ")]
        bounds = dict(re.findall(r'"([\w-]+)>=([\w.]+)', required))
        self.assertIn("tensorflow", bounds)
        for name, bound in bounds.items():
            self.assertEqual(Version(pinned[name]), Version(bound), name)


if __name__ == "__main__":
    absltest.main()
