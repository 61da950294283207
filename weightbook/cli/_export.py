"""`weightbook export`."""

from collections.abc import Sequence
from typing import Any

from weightbook.cli import _models, _output


def run(model: str, imports: Sequence[str], **output_options: Any) -> None:
    output = _output.Output(**output_options)
    if output.calibration is not None and output.kind != "litert-int8":
        raise ValueError("--calibration applies only to --format litert-int8. Pass both.")
    print(f"Opening {model}", flush=True)
    output.write(_models.load(model, imports))
