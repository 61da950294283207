"""Makes each process of the tests start sooner. Python imports this from PYTHONPATH."""

import gc
import os
import sys

# Tracing makes many objects and little garbage.
gc.set_threshold(200_000)

# TensorFlow and Keras import these whenever they are installed, which takes seconds.
for name in {"jax", "pandas"} - set(os.environ.get("TESTS_IMPORT", "").split()):
    sys.modules[name] = None
