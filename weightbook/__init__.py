"""Weight clustering for Keras 3 models on TensorFlow."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from weightbook._packed_file import read_packed

__all__ = [
    "cluster_weights",
    "clustering",
    "compare",
    "compress",
    "compression",
    "distill",
    "distribute",
    "embeddings",
    "export",
    "horovod",
    "kernels",
    "load_model",
    "prune_channels",
    "pruning",
    "quantization",
    "read_packed",
    "strip_clustering",
]

_HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None
# The `weightbook` command sets this flag, so that it loads TensorFlow only if it needs to.
_DEFERS_IMPORTS = getattr(sys.modules.get("_weightbook_main"), "DEFER_IMPORTS", False)

# These imports register our layers with Keras, which lets `load_model` open a clustered model
# after a plain `import weightbook`.
if _HAS_TENSORFLOW and not _DEFERS_IMPORTS:
    from weightbook import (
        clustering,
        compression,
        distribute,
        embeddings,
        export,
        horovod,
        kernels,
        pruning,
        quantization,
    )
    from weightbook._loading import load_model
    from weightbook.clustering import cluster_weights, strip_clustering
    from weightbook.compression import compare, compress, distill, prune_channels
elif not TYPE_CHECKING:
    _PACKAGE_OF_FUNCTION = {
        "cluster_weights": "clustering",
        "strip_clustering": "clustering",
        "compare": "compression",
        "compress": "compression",
        "distill": "compression",
        "prune_channels": "compression",
        "load_model": "_loading",
    }

    def __getattr__(name: str) -> Any:
        """Imports a subpackage when it, or one of its functions, is first used."""
        if name not in __all__:
            raise AttributeError(f"module 'weightbook' has no attribute {name!r}")
        if not _HAS_TENSORFLOW and name != "kernels":
            raise ImportError(f"weightbook.{name} needs TensorFlow. Run `pip install tensorflow`.")
        package = importlib.import_module(f"weightbook.{_PACKAGE_OF_FUNCTION.get(name, name)}")
        return getattr(package, name) if name in _PACKAGE_OF_FUNCTION else package
