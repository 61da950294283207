"""The commands. `weightbook NAME` calls `run` in `_NAME.py`.

Their flags are declared in `_weightbook_main.py`, outside the package.
"""

__all__: list[str] = []
