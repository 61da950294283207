"""Horovod's modules, so that a script written for it runs with only its import changed.

`import horovod.tensorflow as hvd` becomes `import weightbook.horovod.tensorflow as hvd`.
"""

import importlib
from typing import Any

# This import registers the layer, so that its files open after a plain `import weightbook`.
from weightbook.horovod import _batch_norm as _batch_norm
from weightbook.horovod import _unsupported

__all__ = ["tensorflow"]


def __getattr__(name: str) -> Any:
    # Only on request, because that import makes TensorFlow join the other ranks when it starts.
    if name in ("tensorflow", "keras"):
        return importlib.import_module(f"{__name__}.{name}")
    raise _unsupported.error_for(__name__, name)
