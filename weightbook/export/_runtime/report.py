"""What `save_litert` and `save_onnx` return."""

import dataclasses

from weightbook._base import terminal

# The table names so many weights for each reason.
_MAX_KEYS_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Report:
    """What a runtime's file is like. It prints as a table.

    >>> report = wb.export.save_litert(wb.compress(model, bits=8, runtime="litert"), "mlp.tflite")
    >>> report.runtime, report.slow, report.error < 0.05
    ('LiteRT', {}, True)

    Attributes:
        runtime: The runtime that the file is for.
        file_bytes: Its size.
        error: How far its outputs were from the model's in the check, as a share of their RMS. It
            is None if they were not compared.
        slow: The keys of the compressed weights that the runtime computes with as floats, and why.
        arena_bytes: For LiteRT Micro, the size of arena that the interpreter needed in the check.
    """

    runtime: str
    file_bytes: int
    error: float | None
    slow: dict[str, str]
    arena_bytes: int | None = None

    def __str__(self) -> str:
        check = "none" if self.error is None else f"within {self.error:.2%} of the model"
        rows = [
            ("size", terminal.readable_size(self.file_bytes)),
            (f"check in {self.runtime}", check),
        ]
        if self.arena_bytes:
            rows.append(("arena", f"{self.arena_bytes:,} bytes"))
        return terminal.format_table([*rows, *(("in floats", line) for line in self.slow_lines())])

    def slow_lines(self) -> list[str]:
        """`slow` as one line for each reason."""
        lines = []
        for reason in dict.fromkeys(self.slow.values()):
            keys = [key for key, why in self.slow.items() if why == reason]
            more = len(keys) - _MAX_KEYS_SHOWN
            named = ", ".join(keys[:_MAX_KEYS_SHOWN]) + (f" and {more} more" if more > 0 else "")
            lines.append(f"{named}: {reason}")
        return lines
