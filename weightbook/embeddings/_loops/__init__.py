"""The loops of tables, which Numba compiles. Each module is imported when it is first used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightbook.embeddings._loops import formulas, index, rows, scores

__all__ = ["formulas", "index", "rows", "scores"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
