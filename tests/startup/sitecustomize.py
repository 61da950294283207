"""Makes each process of the tests start and end sooner. Python imports this from PYTHONPATH."""

import atexit
import gc
import os
import sys

# Tracing makes many objects and little garbage.
gc.set_threshold(200_000)
# At its end, Python would search all of TensorFlow's objects for garbage.
atexit.register(gc.freeze)

# TensorFlow and Keras import these whenever they are installed, which takes seconds.
wanted = os.environ.get("TESTS_IMPORT", "").replace("jax", "jax scipy").split()
for name in {"jax", "pandas", "scipy"}.difference(wanted):
    sys.modules[name] = None
