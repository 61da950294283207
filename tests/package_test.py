"""The package as a user installs and imports it."""

import inspect
import re
import shutil
import zipfile

from absl.testing import absltest
from packaging.version import Version

from tests import helpers
from tools import public_api

_USE = """
import os, keras, tensorflow
before = dict(os.environ)
import weightbook, _weightbook_launch, _weightbook_main
from weightbook.cli import _fashion
assert dict(os.environ) == before
assert all(hasattr(weightbook, name) for name in weightbook.__all__)
print(weightbook.__file__, _weightbook_main.__file__, len(_fashion.load()[0][0]), sep="\\n")
"""


_PATCHES = """
import sys, keras, numpy as np, tensorflow as tf

def members():
    modules = [m for n, m in sys.modules.items() if n.startswith(("keras.", "tensorflow.python."))]
    classes = {c for m in modules for c in vars(m).values() if isinstance(c, type)}
    return {(c, n): m for c in classes for n, m in vars(c).items() if type(m) in KINDS}

def changes():
    changed = (key for key, member in members().items() if before.get(key) is not member)
    print(*sorted(f"{c.__name__}.{n}" for c, n in changed if c in known))

KINDS = type(members), property
before = members()
known = {c for c, _ in before}
import weightbook as wb
changes()
wb.embeddings.DynamicEmbedding(2)
changes()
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

    def test_an_import_patches_nothing_and_a_table_only_what_the_docs_list(self):
        on_import, with_a_table = helpers.python("-c", _PATCHES).stdout.splitlines()
        self.assertEmpty(on_import)
        page = (helpers.ROOT / "docs/architecture.md").read_text("utf-8")
        rows = [row.split("|") for row in page.splitlines() if "| the first table |" in row]
        listed = [name for row in rows for name in re.findall(r"`(.*?)`", row[1])]
        self.assertCountEqual(with_a_table.split(), listed)

    @helpers.quick
    def test_no_stack_frame_is_read(self):
        readers = re.compile(
            r"_getframe|currentframe|inspect\.stack|f_back|extract_stack|walk_stack"
        )
        sources = (helpers.ROOT / "weightbook").rglob("*.py")
        self.assertEmpty([path for path in sources if readers.search(path.read_text("utf-8"))])

    @helpers.quick
    def test_a_public_package_holds_only_public_names(self):
        for name, package in public_api.names():
            if inspect.ismodule(package) and hasattr(package, "__path__"):
                own = (
                    n for n, x in vars(package).items() if not inspect.ismodule(x) and n[0] != "_"
                )
                self.assertContainsSubset(own, [*package.__all__, "Any"], name)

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
