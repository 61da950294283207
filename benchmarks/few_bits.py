"""What each part of entropy coding gains at about 2 bits, for a packed file of a given size.

It needs keras-hub, WikiText-2's valid.txt and test.txt, and Fashion-MNIST's IDX files.
"""

import contextlib
from unittest import mock

import _common
import _language_models as language
import _models
import _processes
import _shipped_models
import _timing
from _common import size

SIZES = {"minilm": [6e6], "distilgpt2": [21e6], "cnn": [20e3, 12e3]}
SMALLEST_AT_FIXED_WIDTHS = 19_700  # The CNN at one bit for each value.
SEQUENCES = 16  # Of distilgpt2's test text, evenly spaced.
# There are no public options for these, since they only make the result worse.
_PACKAGE = "weightbook.compression"
WITHOUT = {
    "without rate-aware rounding": (f"{_PACKAGE}._solve.coded_fitting._MAX_PULLS", [0.0]),
    "without flattening": (f"{_PACKAGE}._solve.coded_fitting._FLATTENING", 1.0),
    "without feedback between channels": (f"{_PACKAGE}._measure.gradients.MAX_BLOCK_SIZE", 0),
}
METHODS = ["default", *WITHOUT, "fixed widths"]


def cnn(folder):
    """The model, its calibration data, and a function that judges a copy of it."""
    import keras

    (x, _), test = _models.fashion(folder)

    def judge(model):
        return f"{_models.accuracy(model, *test):.2f}%"

    return _models.cnn(keras), x[: size(512, tiny=8)], judge


def pretrained(name, wikitext):
    subject = _shipped_models.SUBJECTS[name]
    model, calibration, test = _shipped_models.load(name, wikitext)
    if name == "distilgpt2":
        ids = test["token_ids"]
        test = language.gpt2_inputs(ids[:: len(ids) // SEQUENCES][:SEQUENCES])
    calibration = _shipped_models.as_input(model, calibration)
    return model, calibration, _shipped_models.judge(model, subject.quality, test)


def measure(name, goal, method, wikitext, fashion):
    import weightbook as wb

    model, calibration, judge = cnn(fashion) if name == "cnn" else pretrained(name, wikitext)
    options = {"entropy_coding": False} if method == "fixed widths" else {}
    with mock.patch(*WITHOUT[method]) if method in WITHOUT else contextlib.nullcontext():
        clustered = wb.compress(model, target_bytes=goal, calibration_data=calibration, **options)
    with _common.packed_file(clustered) as path:
        seconds = []
        for _ in range(size(3, tiny=1)):
            watch = _timing.Stopwatch()
            loaded = wb.export.load_packed(path)
            seconds.append(watch.processor_seconds())
        return path.stat().st_size, judge(loaded), judge(model), _timing.median(seconds)


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "wikitext", language.WIKITEXT_HELP)
    _common.add_folder(parser, "fashion", _models.FASHION_HELP)
    parser.add_argument(
        "--models", nargs="+", choices=SIZES, default=size(list(SIZES), tiny=["cnn"])
    )
    methods = size(METHODS, tiny=["default"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=methods)
    arguments = parser.parse_args()
    _common.print_machine()
    _common.print_header(
        "model", "method", "bytes", "quality", "as floats", "processor time to load"
    )
    for name in arguments.models:
        tiny = SIZES[name][0] if name == "cnn" else language.TINY_FILE_BYTES
        for goal in size(SIZES[name], tiny=[tiny]):
            for method in arguments.methods:
                if method == "fixed widths" and goal < SMALLEST_AT_FIXED_WIDTHS:
                    continue
                found, quality, floats, seconds = _processes.in_process(
                    measure, name, goal, method, arguments.wikitext, arguments.fashion
                )
                _common.print_row(name, method, f"{found:,}", quality, floats, f"{seconds:.2f} s")


if __name__ == "__main__":
    main()
