"""For tools that look for setup.py. The package is described in pyproject.toml."""

import setuptools

setuptools.setup()
