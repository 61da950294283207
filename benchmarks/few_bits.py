"""What each part of entropy coding gains at about 2 bits, for a packed file of a given size.

It needs keras-hub, WikiText-2's valid.txt and test.txt, and Fashion-MNIST's IDX files.
"""

import argparse
import contextlib
import pathlib
import statistics
import tempfile
import time
from unittest import mock

import _common
import _shipped_models
import accuracy
import language
import numpy as np

SIZES = {"minilm": [6e6], "distilgpt2": [21e6], "cnn": [20e3, 12e3]}
SMALLEST_AT_FIXED_WIDTHS = 19_700  # The CNN at one bit for each value.
SEQUENCES = 16  # Of distilgpt2's test text, evenly spaced.
# There are no public options for these, since they only make the result worse.
_PACKAGE = "weightbook.compression"
_WITHOUT = {
    "without rate-aware rounding": (f"{_PACKAGE}._solve.coded_fitting._MAX_PULLS", [0.0]),
    "without flattening": (f"{_PACKAGE}._solve.coded_fitting._FLATTENING", 1.0),
    "without feedback between channels": (f"{_PACKAGE}._measure.gradients.MAX_BLOCK_SIZE", 0),
}
METHODS = ["default", *_WITHOUT, "fixed widths"]


def cnn(folder):
    """The model, its calibration data, and a function that judges a copy of it."""
    import keras

    from weightbook.cli import _fashion

    (x, _), (test_x, test_y) = _fashion.load(pathlib.Path(folder))

    def judge(model):
        return f"{np.mean(model.predict(test_x, 500, verbose=0).argmax(-1) == test_y):.2%}"

    return accuracy.trained_model(keras), x[:512], judge


def pretrained(name, wikitext):
    subject = _shipped_models.SUBJECTS[name]
    model, calibration, test = subject.load(wikitext)
    if name == "distilgpt2":
        ids = test["token_ids"]
        test = language.inputs(ids[:: len(ids) // SEQUENCES][:SEQUENCES])
    calibration = _shipped_models.as_input(model, calibration)
    return model, calibration, _shipped_models.judge(model, subject.quality, test)


def measure(name, size, method, wikitext, fashion):
    import weightbook as wb

    model, calibration, judge = cnn(fashion) if name == "cnn" else pretrained(name, wikitext)
    options = {"entropy_coding": False} if method == "fixed widths" else {}
    with mock.patch(*_WITHOUT[method]) if method in _WITHOUT else contextlib.nullcontext():
        clustered = wb.compress(model, target_bytes=size, calibration_data=calibration, **options)
    with tempfile.TemporaryDirectory() as folder:
        wb.export.save_packed(clustered, path := pathlib.Path(folder, "model.safetensors"))
        seconds = []
        for _ in range(3):
            start = time.process_time()
            loaded = wb.export.load_packed(path)
            seconds.append(time.process_time() - start)
        return path.stat().st_size, judge(loaded), judge(model), statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", help="the folder of valid.txt and test.txt")
    parser.add_argument("fashion", help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    _common.print_machine()
    _common.print_header(
        "model", "method", "bytes", "quality", "as floats", "processor time to load"
    )
    for name in arguments.models:
        for size in SIZES[name]:
            for method in arguments.methods:
                if method == "fixed widths" and size < SMALLEST_AT_FIXED_WIDTHS:
                    continue
                found, quality, floats, seconds = _common.in_process(
                    measure, name, size, method, arguments.wikitext, arguments.fashion
                )
                _common.print_row(name, method, f"{found:,}", quality, floats, f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
