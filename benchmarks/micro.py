"""Flash, arena, accuracy and time of the Fashion-MNIST CNN in LiteRT Micro's interpreter."""

import pathlib
import tempfile

import _common
import _models
import keras
from _common import size

import weightbook as wb
from weightbook.cli import _fashion


def main():
    parser = _common.parser(__doc__)
    parser.add_argument("--data", help=f"{_models.FASHION_HELP} (default: the demo's sample)")
    (x, _), test = _models.fashion(parser.parse_args().data)
    model = _models.with_weights(_fashion.cnn(), _models.CNN_WEIGHTS)
    calibration = x[: size(512, tiny=8)]
    goals = {"8 bits, with no table": {"bits": 8}}
    if not _common.is_tiny():  # Meeting a size takes several exports.
        goals["40 kB"] = {"target_bytes": 40_000}

    _common.print_machine()
    _common.print_header("", "flash", "arena", "accuracy", "float's", "same class", "latency")
    for name, goal in goals.items():
        small = wb.compress(
            model, calibration_data=calibration, outputs="logits", runtime="micro", **goal
        )
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "model.tflite")
            report = wb.export.save_litert(
                small, path, encoding="micro", calibration_data=calibration
            )
            metrics = [keras.metrics.SparseCategoricalAccuracy("accuracy")]
            found = wb.compare(model, path, *test, metrics=metrics, outputs="logits")
        before, after = found.metrics["accuracy"]
        _common.print_row(
            name,
            f"{report.file_bytes:,} B",
            f"{report.arena_bytes:,} B",
            *(f"{share:.1%}" for share in (after, before, found.agreement)),
            f"{1000 * found.latency:.2f} ms in {found.runtime}",
        )


if __name__ == "__main__":
    main()
