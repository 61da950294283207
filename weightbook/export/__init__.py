"""Small files from clustered models.

Each exporter takes a clustered model, from one device or any strategy, or a model
that was stripped after clustering.
"""

from weightbook.export._checkpoint import restore_checkpoint, save_checkpoint
from weightbook.export._litert import save_litert
from weightbook.export._packed import load_packed, save_packed
from weightbook.export._saved_model import save_saved_model

__all__ = [
    "load_packed",
    "restore_checkpoint",
    "save_checkpoint",
    "save_litert",
    "save_packed",
    "save_saved_model",
]
