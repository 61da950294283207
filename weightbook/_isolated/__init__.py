"""Converters and runtimes, each in a child process.

They are native code that can crash, and must not take the user's process with them. child.py
starts the process and talks to it. The other modules are what runs there.
"""

from weightbook._isolated.child import Child, ChildError, Crash
from weightbook._isolated.converters import LiteRTConverter, MicroCompressor, OnnxConverter
from weightbook._isolated.generators import (
    Generator,
    LiteRTGenerator,
    OnnxGenerator,
    log_probabilities,
    log_softmax,
)
from weightbook._isolated.hdf5 import Hdf5Checker
from weightbook._isolated.profiles import has_match, profile
from weightbook._isolated.runners import (
    DEFAULT_ENDPOINT,
    Arrays,
    BuiltInRunner,
    LiteRTRunner,
    MicroRunner,
    OnnxRunner,
    Runner,
    SavedModelRunner,
)
