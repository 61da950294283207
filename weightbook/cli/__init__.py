"""The commands. Their arguments are declared in `_weightbook_main`."""

__all__: list[str] = []
