"""Size and perplexity of distilgpt2 after `compress`, beside Keras's own quantization.

It needs keras-hub, and WikiText-2's valid.txt and test.txt. Each finished measurement is kept in
the work folder, so a run that is stopped can be resumed.
"""

import os
import pathlib

import _common
import _language_models as language
import _plot
import _processes
import _timing
import numpy as np
from _common import size

TEST = 8  # Sequences, from the start of test.txt.
PEERS = "int8", "int4", "gptq"


def tokenize(wikitext, folder):
    for name in "valid", "test":
        np.save(f"{folder}/{name}.npy", language.gpt2_sequences(wikitext, name))


def calibration(folder):
    return np.load(f"{folder}/valid.npy")[: language.gpt2_calibration()]


def compress(folder, megabytes):
    import weightbook as wb

    model, data = language.gpt2(), language.gpt2_inputs(calibration(folder))
    watch, path = _timing.Stopwatch(), pathlib.Path(folder, f"{megabytes:g}.safetensors")
    clustered = wb.compress(model, target_bytes=megabytes * 1e6, calibration_data=data)
    wb.export.save_packed(clustered, path)
    seconds = watch.seconds()
    return {"bytes": path.stat().st_size, "seconds": seconds, "memory": _common.memory_mb()}


def quantize(folder, mode):
    import keras

    model, watch = language.gpt2(), _timing.Stopwatch()
    if mode == "gptq":
        config = keras.quantizers.GPTQConfig(
            dataset=list(calibration(folder)[:, None]),
            tokenizer=language.gpt2_tokenizer(),
            weight_bits=4,
            num_samples=language.gpt2_calibration(),
            sequence_length=language.gpt2_length(),
        )
        model.quantize(mode, config=config)
    else:
        model.quantize(mode)
    cost = {"seconds": watch.seconds(), "memory": _common.memory_mb()}
    return cost | measure(model, folder, TEST)


def evaluate(folder, name, count):
    """Measures the float model or a packed file, on `count` test sequences or with None on all."""
    import keras_hub  # noqa: F401 (load_packed can build keras-hub's layers only after this.)

    import weightbook as wb

    path = f"{folder}/{name}.safetensors"
    model = language.gpt2() if name == "float" else wb.export.load_packed(path)
    return measure(model, folder, count)


def measure(model, folder, count):
    import tensorflow as tf

    @tf.function
    def loss(x):
        logits = model(x, training=False)[0]
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(
            tf.roll(x["token_ids"][0], -1, 0), logits
        )
        return tf.reduce_mean(each[:-1])

    sequences = np.load(f"{folder}/test.npy")[:count]
    losses = [float(loss(language.gpt2_inputs(ids[None]))) for ids in sequences]
    total = sum(np.asarray(variable).nbytes for variable in model.weights)
    return {"bytes": total, "perplexity": float(np.exp(np.mean(losses)))}


def report(work, arguments):
    def once(function, *given):
        """Runs a measurement, unless the work folder has its result already."""
        path = work / ("-".join([function.__name__, *map(str, given)]) + ".json")
        return _processes.once(path, _processes.in_process, function, str(work), *given)

    if not (work / "test.npy").exists():
        _processes.in_process(tokenize, arguments.wikitext, str(work))
    _common.print_machine()
    _common.print_header("", "size", "perplexity", "over float", "time", "peak memory")
    rows = {}

    def add(name, row):
        rows[name] = row
        rise = row["perplexity"] / rows["float"]["perplexity"] - 1
        cost = "", ""
        if "seconds" in row:
            cost = f"{row['seconds']:.0f} s", f"{row['memory']:,.0f} MB"
        cells = f"{row['bytes'] / 1e6:.1f} MB", f"{row['perplexity']:.2f}", f"{rise:.1%}"
        _common.print_row(name, *cells, *cost)

    add("float", once(evaluate, "float", TEST))
    for goal in arguments.sizes:
        made = once(compress, float(goal))
        add(f"weightbook, {goal:g} MB", once(evaluate, f"{goal:g}", TEST) | made)
    for mode in arguments.peers:
        add(f"Keras {mode}", once(quantize, mode))
    for name in arguments.full:
        print(f"All of test.txt, {name}: {once(evaluate, name, None)['perplexity']:.2f}")
    if arguments.plot:
        points = {name: (row["bytes"] / 1e6, row["perplexity"]) for name, row in rows.items()}
        ours = sorted(points.pop(name) for name in rows if name.startswith("weightbook"))
        length = language.gpt2_length()
        subtitle = (
            f"Measured on the first {TEST} sequences of {length} tokens, not on the whole test text"
        )
        chart = _plot.perplexity_against_size(points.pop("float"), ours, points, subtitle)
        pathlib.Path(arguments.plot).write_text(chart)


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "wikitext", language.WIKITEXT_HELP)
    _common.add_folder(parser, "work", "a folder for models and finished rows")
    sizes = size([47, 35, 21], tiny=[language.TINY_FILE_BYTES / 1e6])
    parser.add_argument("--sizes", type=float, nargs="*", default=sizes, metavar="MB")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=size(PEERS, tiny=["int8"]))
    parser.add_argument("--full", nargs="*", default=[], help="float or sizes, on all of test.txt")
    parser.add_argument("--plot", default=size(None, tiny=os.devnull), help="an SVG file to write")
    arguments = parser.parse_args()
    with _common.work_folder(arguments.work) as work:
        report(work, arguments)


if __name__ == "__main__":
    main()
