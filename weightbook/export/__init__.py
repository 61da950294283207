"""Small files from clustered models.

Each exporter takes a clustered model, from one device or any strategy, or a model
that was stripped after clustering.
"""

from weightbook.export._checkpoint import restore_checkpoint, save_checkpoint
from weightbook.export._litert import save_litert
from weightbook.export._packed import load_packed, save_packed
from weightbook.export._saved_model import save_saved_model

# isort: split
# Not public: for the packages above this one.
from weightbook.export._page import render as render_page  # noqa: F401
from weightbook.export._read import check_no_table as check_no_table
from weightbook.export._size import LONGEST_NUMBER as LONGEST_NUMBER
from weightbook.export._size import Bound as SizeBound  # noqa: F401
from weightbook.export._size import dense_bytes as dense_bytes
from weightbook.export._size import packed_bytes as packed_bytes
from weightbook.export._statistics import statistics as statistics
from weightbook.export._summary import of_model as summary_of_model  # noqa: F401
from weightbook.export._summary import of_packed_file as summary_of_packed_file  # noqa: F401

__all__ = [
    "load_packed",
    "restore_checkpoint",
    "save_checkpoint",
    "save_litert",
    "save_packed",
    "save_saved_model",
]
