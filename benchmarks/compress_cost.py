"""The processor time and memory of `compress`: beside another checkout, and as a model grows.

It needs what shipping.py does, but no peer.
"""

import argparse
import os
import time

import _common
import _shipped_models
import language

# Layers, width and vocabulary.
SHAPES = {
    "distilgpt2": (6, 768, 50257),
    "four-times": (24, 768, 4 * 50257),
    "gpt2-medium": (24, 1024, 50257),
}


def timed(model, **options):
    import weightbook as wb

    _common.reset_peak_memory()
    start, processor_start = time.perf_counter(), time.process_time()
    clustered = wb.compress(model, **options)
    cost = time.process_time() - processor_start, time.perf_counter() - start, _common.memory_mb()
    return clustered, cost


def at_four_bits(name, wikitext):
    import weightbook as wb

    subject = _shipped_models.SUBJECTS[name]
    model, calibration, test = subject.load(wikitext)
    calibration = _shipped_models.as_input(model, calibration)
    clustered, cost = timed(model, calibration_data=calibration, **subject.goal)
    judge = _shipped_models.judge(model, subject.quality, test)
    return cost, judge(wb.strip_clustering(clustered))


def made_up(layers, width, vocabulary):
    """A GPT-2 with random weights, at 3 bits, with the amount of data that language.py uses."""
    import keras_hub
    import numpy as np

    backbone = keras_hub.models.GPT2Backbone(vocabulary, layers, width // 64, width, 4 * width)
    model = keras_hub.models.GPT2CausalLM(backbone)
    ids = np.random.default_rng(0).zipf(1.2, (language.CALIBRATION, language.LENGTH)) % vocabulary
    data, count = language.inputs(ids.astype("int32")), model.count_params()
    return timed(model, target_bytes=count * 3 / 8, calibration_data=data)[1], count


def cells(cost, reference):
    units = "s", "s", "MB"
    return [f"{a:,.0f} {u} ({a / b:.2f}x)" for a, b, u in zip(cost, reference, units, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", help="the folder of valid.txt and test.txt")
    parser.add_argument("--baseline", metavar="CHECKOUT", help="another version, to compare with")
    parser.add_argument("--only", choices=["models", "growth"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    titles = "processor time", "time", "peak memory"
    _common.print_machine()
    if arguments.only != "growth":
        versions = {"this checkout": {}}
        if arguments.baseline:
            paths = [os.path.abspath(arguments.baseline), os.environ.get("PYTHONPATH")]
            versions = {"baseline": {"PYTHONPATH": os.pathsep.join(filter(None, paths))}} | versions
        _common.print_header("model", "version", "quality", *titles)
        for name in "minilm", "resnet18":
            first = None
            for version, environment in versions.items():
                cost, quality = _common.in_process(
                    at_four_bits, name, arguments.wikitext, **environment
                )
                _common.print_row(name, version, quality, *cells(cost, first := first or cost))
    if arguments.only != "models":
        _common.print_header("shape", "weights", *titles)
        first = None
        for shape in arguments.shapes:
            cost, count = _common.in_process(made_up, *SHAPES[shape])
            first = first or (cost, count)
            size = f"{count / 1e6:.0f}M ({count / first[1]:.2f}x)"
            _common.print_row(shape, size, *cells(cost, first[0]))


if __name__ == "__main__":
    main()
