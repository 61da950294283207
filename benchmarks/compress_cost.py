"""The processor time and memory of `compress`: beside another checkout, and as a model grows.

It needs what shipping.py does, but no peer.
"""

import functools
import os

import _common
import _language_models as language
import _processes
import _shipped_models
import _timing
from _common import size

# Layers, width and vocabulary.
SHAPES = {
    "distilgpt2": (6, 768, 50257),
    "gpt2-medium": (24, 1024, 50257),
    "tiny": (1, 64, 512),
}
# The columns, and their units.
COSTS = {"processor time": "s", "time": "s", "peak memory": "MB"}


def timed(model, **options):
    import weightbook as wb

    _common.reset_peak_memory()
    watch = _timing.Stopwatch()
    clustered = wb.compress(model, **options)
    cost = watch.processor_seconds(), watch.seconds(), _common.memory_mb()
    return clustered, dict(zip(COSTS, cost, strict=True))


def at_four_bits(name, wikitext):
    import weightbook as wb

    subject = _shipped_models.SUBJECTS[name]
    model, calibration, test = _shipped_models.load(name, wikitext)
    calibration = _shipped_models.as_input(model, calibration)
    clustered, cost = timed(model, calibration_data=calibration, **subject.goal)
    judge = _shipped_models.judge(model, subject.quality, test)
    return cost | {"quality": judge(wb.strip_clustering(clustered))}


def made_up(layers, width, vocabulary):
    """A GPT-2 with random weights, at 3 bits, with the amount of data that language.py uses."""
    import keras_hub
    import numpy as np

    backbone = keras_hub.models.GPT2Backbone(vocabulary, layers, width // 64, width, 4 * width)
    model = keras_hub.models.GPT2CausalLM(backbone)
    shape = language.gpt2_calibration(), language.gpt2_length()
    ids = np.random.default_rng(0).zipf(1.2, shape) % vocabulary
    data, count = language.gpt2_inputs(ids.astype("int32")), model.count_params()
    return timed(model, target_bytes=count * 3 / 8, calibration_data=data)[1] | {"weights": count}


def cells(own, reference):
    return [
        f"{_timing.median(own[cost]):,.0f} {unit}, x {_timing.ratio(own[cost], reference[cost])}"
        for cost, unit in COSTS.items()
    ]


def print_models(wikitext, baseline, rounds):
    versions = {"this checkout": {}}
    if baseline:
        paths = [os.path.abspath(baseline), os.environ.get("PYTHONPATH")]
        versions = {"baseline": {"PYTHONPATH": os.pathsep.join(filter(None, paths))}} | versions
    _common.print_header("model", "version", "quality", *COSTS)
    for name in size(["minilm", "resnet18"], tiny=["resnet18"]):
        contenders = {
            version: functools.partial(_processes.in_process, at_four_bits, name, wikitext, **paths)
            for version, paths in versions.items()
        }
        results = _timing.take_turns(contenders, rounds)
        first = next(iter(results.values()))
        for version, own in results.items():
            _common.print_row(name, version, own["quality"][0], *cells(own, first))


def print_growth(shapes, rounds):
    _common.print_header("shape", "weights", *COSTS)
    contenders = {s: functools.partial(_processes.in_process, made_up, *SHAPES[s]) for s in shapes}
    results = _timing.take_turns(contenders, rounds)
    first = results[shapes[0]]
    for shape, own in results.items():
        count, reference = own["weights"][0], first["weights"][0]
        _common.print_row(
            shape, f"{count / 1e6:.0f}M, x {count / reference:.2f}", *cells(own, first)
        )


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "wikitext", language.WIKITEXT_HELP)
    parser.add_argument("--baseline", metavar="CHECKOUT", help="another version, to compare with")
    parser.add_argument("--only", choices=["models", "growth"])
    shapes = size([shape for shape in SHAPES if shape != "tiny"], tiny=["tiny"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes)
    parser.add_argument("--rounds", type=int, default=1, help="processes for each row")
    arguments = parser.parse_args()
    _common.print_machine()
    if arguments.only != "growth":
        print_models(arguments.wikitext, arguments.baseline, arguments.rounds)
    if arguments.only != "models":
        print_growth(arguments.shapes, arguments.rounds)


if __name__ == "__main__":
    main()
