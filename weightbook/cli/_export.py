"""`weightbook export`."""

from collections.abc import Sequence
from typing import Any

from weightbook.cli import _models, _output


def run(model: str, imports: Sequence[str], **output_options: Any) -> None:
    output = _output.Output(**output_options)
    output.check_paths(model, imports, [])
    if output.calibration is not None and not output.target:
        raise ValueError("--calibration applies only to LiteRT and ONNX files. Leave it out.")
    print(f"Opening {model}", flush=True)
    loaded = _models.load(model, imports)
    output.check_calibration(loaded)
    output.write(loaded, output.calibration_data(loaded))
