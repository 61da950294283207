"""Size and perplexity of distilgpt2 after `compress`, beside Keras's own quantization.

It needs keras-hub, and WikiText-2's valid.txt and test.txt. Each finished measurement is kept in
the work folder, so a run that is stopped can be resumed.
"""

import argparse
import json
import pathlib
import time

import _common
import _plot
import numpy as np

PRESET = "hf://distilbert/distilgpt2"
LENGTH = 512  # Tokens in a sequence.
CALIBRATION, TEST = 16, 8  # Sequences, from the start of valid.txt and of test.txt.
PEERS = "int8", "int4", "gptq"


def load():
    import keras_hub

    return keras_hub.models.GPT2CausalLM.from_preset(PRESET, preprocessor=None)


def tokenizer():
    import keras_hub

    return keras_hub.tokenizers.GPT2Tokenizer.from_preset(PRESET)


def tokenize(wikitext, folder):
    for name in "valid", "test":
        ids = np.array(tokenizer()(pathlib.Path(wikitext, f"{name}.txt").read_text("utf-8")), "i4")
        np.save(f"{folder}/{name}.npy", ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH))


def inputs(ids):
    return {"token_ids": ids, "padding_mask": np.ones(ids.shape, "int32")}


def compress(folder, megabytes):
    import weightbook as wb

    model, data = load(), inputs(np.load(f"{folder}/valid.npy")[:CALIBRATION])
    start, path = time.perf_counter(), pathlib.Path(folder, f"{megabytes:g}.safetensors")
    clustered = wb.compress(model, target_bytes=megabytes * 1e6, calibration_data=data)
    wb.export.save_packed(clustered, path)
    seconds = time.perf_counter() - start
    return {"bytes": path.stat().st_size, "seconds": seconds, "memory": _common.memory_mb()}


def quantize(folder, mode):
    import keras

    model, start = load(), time.perf_counter()
    if mode == "gptq":
        config = keras.quantizers.GPTQConfig(
            dataset=list(np.load(f"{folder}/valid.npy")[:CALIBRATION, None]),
            tokenizer=tokenizer(),
            weight_bits=4,
            num_samples=CALIBRATION,
            sequence_length=LENGTH,
        )
        model.quantize(mode, config=config)
    else:
        model.quantize(mode)
    cost = {"seconds": time.perf_counter() - start, "memory": _common.memory_mb()}
    return cost | measure(model, folder, TEST)


def evaluate(folder, name, count):
    """Measures the float model or a packed file, on `count` test sequences or with None on all."""
    import keras_hub  # noqa: F401 (load_packed can build keras-hub's layers only after this.)

    import weightbook as wb

    model = load() if name == "float" else wb.export.load_packed(f"{folder}/{name}.safetensors")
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

    losses = [float(loss(inputs(ids[None]))) for ids in np.load(f"{folder}/test.npy")[:count]]
    size = sum(np.asarray(variable).nbytes for variable in model.weights)
    return {"bytes": size, "perplexity": float(np.exp(np.mean(losses)))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", help="the folder of valid.txt and test.txt")
    parser.add_argument("work", type=pathlib.Path, help="a folder for models and finished rows")
    parser.add_argument("--sizes", type=float, nargs="*", default=[47, 35, 21], metavar="MB")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--full", nargs="*", default=[], help="float or sizes, on all of test.txt")
    parser.add_argument("--plot", type=pathlib.Path, help="an SVG file to write")
    arguments = parser.parse_args()
    folder = str(arguments.work)
    arguments.work.mkdir(exist_ok=True)

    def once(function, *given):
        """Runs a measurement, unless the work folder has its result already."""
        path = arguments.work / ("-".join([function.__name__, *map(str, given)]) + ".json")
        if not path.exists():
            path.write_text(json.dumps(_common.in_process(function, folder, *given)))
        return json.loads(path.read_text())

    if not (arguments.work / "test.npy").exists():
        _common.in_process(tokenize, arguments.wikitext, folder)
    _common.print_machine()
    _common.print_header("", "size", "perplexity", "over float", "time", "peak memory")
    rows = {}

    def add(name, row):
        rows[name] = row
        rise = row["perplexity"] / rows["float"]["perplexity"] - 1
        cost = [f"{row['seconds']:.0f} s", f"{row['memory']:,.0f} MB"] if "seconds" in row else []
        size, perplexity = f"{row['bytes'] / 1e6:.1f} MB", f"{row['perplexity']:.2f}"
        _common.print_row(name, size, perplexity, f"{rise:.1%}", *cost)

    add("float", once(evaluate, "float", TEST))
    for size in arguments.sizes:
        made = once(compress, float(size))
        add(f"weightbook, {size:g} MB", once(evaluate, f"{size:g}", TEST) | made)
    for mode in arguments.peers:
        add(f"Keras {mode}", once(quantize, mode))
    for name in arguments.full:
        print(f"All of test.txt, {name}: {once(evaluate, name, None)['perplexity']:.2f}")
    if arguments.plot:
        points = {name: (row["bytes"] / 1e6, row["perplexity"]) for name, row in rows.items()}
        ours = sorted(points.pop(name) for name in rows if name.startswith("weightbook"))
        subtitle = (
            f"Measured on the first {TEST} sequences of {LENGTH} tokens, not on the whole test text"
        )
        chart = _plot.perplexity_against_size(points.pop("float"), ours, points, subtitle)
        arguments.plot.write_text(chart)


if __name__ == "__main__":
    main()
