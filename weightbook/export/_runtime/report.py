"""What `save_litert` and `save_onnx` return."""

import dataclasses
from collections.abc import Sequence

from weightbook._base import terminal

# The table names so many weights for each reason.
_MAX_NAMES_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class WeightReport:
    """What has become of one weight in a runtime's file.

    >>> report = wb.export.save_litert(wb.compress(model, bits=8, runtime="litert"), "mlp.tflite")
    >>> report.weights["hidden/kernel"]
    WeightReport(state='integer', bits=8, reason='')
    >>> report.weights["hidden/bias"]
    WeightReport(state='constant', bits=32, reason='bias')

    Attributes:
        state: `"integer"` if a kernel computes with its integers, and `"sparse"` if one skips its
            zeros. `"decoded"` if it is stored small and turned into floats, and `"float"` if it is
            stored as floats. `"constant"` is for a vector or the like, which goes into the ops
            around it, and `"variable"` for one that a call may change. It is `"unused"` if no
            output depends on it.
        bits: The width of a stored value or index.
        reason: Why it is not in integers, or not at its own bits.
    """

    state: str
    bits: int
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Report:
    """What a runtime's file is like. It prints as a table.

    >>> report = wb.export.save_litert(wb.compress(model, bits=8, runtime="litert"), "mlp.tflite")
    >>> report.runtime, report.oldest_version, report.slow, report.error < 0.05
    ('LiteRT', '1.0.1', {}, True)

    Attributes:
        runtime: The runtime that the file is for.
        file_bytes: Its size.
        error: How far its outputs were from the model's in the check, as a share of their RMS. It
            is that of the worst output or part of one, and None if they were not compared.
        slow: The keys of the compressed weights that the runtime computes with as floats, and why.
        arena_bytes: For LiteRT Micro, the size of arena that the interpreter needed in the check.
        weights: Each weight of the model, by its key.
        float_layers: The layers that keep float activations, as integers ruined the result.
        oldest_version: The oldest release of the runtime that runs the file. Older ones refuse it.
        not_on_gpu: For LiteRT, the ops that its GPU delegate leaves to the CPU.
    """

    runtime: str
    file_bytes: int
    error: float | None
    slow: dict[str, str]
    arena_bytes: int | None = None
    weights: dict[str, WeightReport] = dataclasses.field(default_factory=dict)
    float_layers: list[str] = dataclasses.field(default_factory=list)
    oldest_version: str | None = None
    not_on_gpu: list[str] | None = None

    def __str__(self) -> str:
        rows = [("size", terminal.readable_size(self.file_bytes))]
        if self.oldest_version:
            rows.append(("runs in", f"{self.runtime} {self.oldest_version} and later"))
        if self.not_on_gpu is not None:
            left = f"leaves to the CPU: {listed(self.not_on_gpu)}"
            rows.append(("GPU delegate", left if self.not_on_gpu else "takes every op"))
        states = [weight.state for weight in self.weights.values()]
        rows.append(("weights", ", ".join(f"{states.count(s)} {s}" for s in dict.fromkeys(states))))
        rows += [("in floats", line) for line in self.slow_lines()]
        wider = {
            key: w.reason for key, w in self.weights.items() if w.state == "integer" and w.reason
        }
        rows += [("at 8 bits", line) for line in _by_reason(wider)]
        if self.float_layers:
            rows.append(("float layers", listed(self.float_layers)))
        if self.arena_bytes:
            rows.append(("arena", f"{self.arena_bytes:,} bytes"))
        check = "none" if self.error is None else f"within {self.error:.2%} of the model"
        return terminal.format_table([*rows, (f"check in {self.runtime}", check)])

    def slow_lines(self) -> list[str]:
        """`slow` as one line for each reason."""
        return _by_reason(self.slow)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _by_reason(reasons: dict[str, str]) -> list[str]:
    return [
        f"{listed([key for key, why in reasons.items() if why == reason])}: {reason}"
        for reason in dict.fromkeys(reasons.values())
    ]
