"""What pruning buys: `prune_channels` beside pruning by magnitude, and LiteRT's sparse kernels.

The pretrained models need what shipping.py does, and can share its work folder.
"""

import os
import pathlib
import tempfile

import _common
import _language_models as language
import _models
import _processes
import _shipped_models as models
import _timing
import chain
import numpy as np
import shipping
from _common import size

PRETRAINED = {"minilm": 0.6, "resnet18": 0.7, "mobilenetv3": 0.7}
# The share of zeros, the block, and any bits that `compress` then rounds to.
SPARSE = [
    (0.9, (4, 1), None),
    (0.9, (1, 1), None),
    (0.97, (1, 1), None),
    (0.5, (1, 1), None),
    (0.9, (16, 1), 8),
]


def by_magnitude(model, flops, x):
    """Each group loses the same share of its channels: those whose weights are the smallest."""
    from weightbook import _data
    from weightbook.compression._channels import groups, rebuilding, tracing
    from weightbook.compression._running import Runner

    runner = Runner(model, _data.calibration_batches(model, x, None), holds_out=False)
    channels = groups.Channels(tracing.Trace(runner))
    failed = rebuilding.failures(runner, channels, channels.groups)
    free, squares = [g for g in channels.groups if g not in failed], np.zeros(channels.count)
    for weight, tensor in channels.trace.weights.items():
        for axis, own in enumerate(channels.of(tensor) if weight.channel_axes else ()):
            rows = np.moveaxis(weight.values(), axis, 0).reshape(len(own), -1)
            np.add.at(squares, own, np.square(rows).sum(1))
    costs = groups.Costs(channels, free)
    for share in np.linspace(1, 0, 201):
        widths = [min(g.widths, key=lambda n, g=g: abs(n - share * g.widths[0])) for g in free]
        if costs.flops(np.array(widths)) <= flops:
            break
    removed = {
        group: group.channels[np.argsort(-squares[group.channels])[width:]]
        for group, width in zip(free, widths, strict=True)
    }
    return rebuilding.without(runner, channels, removed, {})[0]


def pruned(model, flops, x, **options):
    import weightbook as wb

    watch, steps = _timing.Stopwatch(), size(None, tiny=2)
    slim = wb.prune_channels(model, flops=flops, calibration_data=x, tuning_steps=steps, **options)
    return slim, watch.seconds()


def fashion(net, folder):
    """The rows of one net."""
    import keras

    import weightbook as wb

    (x, y), test = _models.fashion(folder)
    keras.utils.set_random_seed(0)
    model, rows = _models.compiled(keras, chain.NETS[net](keras)), []
    if net != "cnn":
        model.fit(x, y, chain.BATCH, 3, verbose=0)
    for flops in size((0.5, 0.25), tiny=[0.5]):
        slim, seconds = pruned(model, flops, x)
        scores = [_models.accuracy(m, *test) for m in (model, by_magnitude(model, flops, x), slim)]
        wb.distill(model, slim, x, epochs=size(3, tiny=1), verbose=0)
        cells = (f"{score:.2f}%" for score in (*scores, _models.accuracy(slim, *test)))
        rows.append([net, flops, *cells, f"{seconds:.0f} s"])
    return rows


def pretrained(folder, name, data):
    """Writes the 4-bit files of the whole model and of the pruned one."""
    import weightbook as wb

    (model, calibration, test), quality = models.load(name, data), models.SUBJECTS[name].quality
    x, kind = models.as_input(model, calibration), "logits" if quality == "KL" else "values"
    slim, seconds = pruned(model, PRETRAINED[name], x, outputs=kind)
    for file, each in ("whole", model), ("slim", slim):
        options = {"outputs": kind, "tuning_steps": size(None, tiny=0)}
        small = wb.compress(each, bits=4, runtime="litert", calibration_data=x, **options)
        wb.export.save_litert(small, f"{folder}/{file}.tflite", check=not _common.is_tiny())
    judge = models.judge(model, quality, test)
    return judge(by_magnitude(model, PRETRAINED[name], x)), judge(slim), seconds


def print_pretrained(name, work, arguments):
    row = shipping.Row(name, "litert", work, arguments)
    data = row.subject.data and getattr(arguments, row.subject.data)
    row.once("prepare", row.apart, shipping.prepare, name, data)
    plain, ours, seconds = row.once("channels", row.apart, pretrained, name, data)
    files = "slim.tflite", "whole.tflite", row.peer("int8") or "float.tflite"
    times = _timing.repeat(lambda: row.apart(shipping.milliseconds, files), size(5, tiny=1))
    _common.print_row(
        f"{name}, {row.subject.quality}",
        *(PRETRAINED[name], plain, ours, f"{row.error(files[0]):.4f}"),
        f"{row.size(files[0]) / 1e6:.3g} MB",
        *(_timing.ratio(times[other], times[files[0]]) for other in files[1:]),
        f"{seconds:.0f} s",
    )


def sparse(share, block, bits):
    """The sizes and the times of an MLP's files: dense, the stock converter's, and ours."""
    import keras
    import tensorflow as tf

    import weightbook as wb

    width, schedule = size(1024, tiny=64), wb.pruning.ConstantSparsity(share, 0)
    stack = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((width,), batch_size=1), *stack, keras.layers.Dense(10)])
    model = wb.pruning.prune_low_magnitude(model, schedule, block_size=block)
    model(x := _models.random_examples(model, 1)[0], training=True)
    files = "dense.tflite", "stock.tflite", "ours.tflite"
    with tempfile.TemporaryDirectory() as folder:
        dense, stock, ours = paths = [pathlib.Path(folder, file) for file in files]
        converter = tf.lite.TFLiteConverter.from_keras_model(wb.pruning.strip_pruning(model))
        dense.write_bytes(converter.convert())
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
        stock.write_bytes(converter.convert())
        model = wb.compress(model, bits=bits, runtime="litert") if bits else model
        wb.export.save_litert(model, ours, check=not _common.is_tiny())
        np.savez(f"{folder}/test.npz", x=x)
        times = _timing.repeat(lambda: shipping.milliseconds(folder, files), size(5, tiny=1))
        return list(map(os.path.getsize, paths)), list(times.values())


def print_sparse():
    _common.print_header("zeros", "dense", "stock converter", "weightbook")
    for share, block, bits in size(SPARSE, tiny=SPARSE[:1]):
        sizes, times = _processes.in_process(sparse, share, block, bits)
        speeds = (
            f"{_timing.median(times[0]):.3f} ms",
            *(_timing.ratio(t, times[0]) for t in times[1:]),
        )
        cells = (f"{n / 1e3:,.0f} kB, {speed}" for n, speed in zip(sizes, speeds, strict=True))
        _common.print_row(f"{share:.0%} in {block}" + f", {bits} bits" * bool(bits), *cells)


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "work", "a folder for the files")
    parser.add_argument("--fashion", help=_models.FASHION_HELP)
    parser.add_argument("--wikitext", help=language.WIKITEXT_HELP)
    parser.add_argument("--peer", help="a Python that has litert-quantizer")
    nets, names = size((["cnn", "depthwise"], list(PRETRAINED)), tiny=(["cnn"], ["resnet18"]))
    parser.add_argument("--nets", nargs="*", choices=nets, default=nets)
    parser.add_argument("--models", nargs="*", choices=PRETRAINED, default=names)
    parser.add_argument("--no-sparse", action="store_true")
    arguments = parser.parse_args()
    needs = {"fashion": arguments.nets, "peer": arguments.models}
    for option, users in (needs | {"wikitext": "minilm" in arguments.models}).items():
        if users and not (getattr(arguments, option) or _common.is_tiny()):
            parser.error(f"these models need --{option}")
    _common.print_machine()
    _common.print_header("net", "flops", "float", "by magnitude", "ours", "after distill", "wait")
    for net in arguments.nets:
        for row in _processes.in_process(fashion, net, arguments.fashion):
            _common.print_row(*row)
    gains = "faster than unpruned", "faster than the peer's int8"
    _common.print_header(
        "model", "flops", "by magnitude", "ours", "at 4 bits", "size", *gains, "wait"
    )
    with _common.work_folder(arguments.work) as work:
        for name in arguments.models:
            print_pretrained(name, work, arguments)
    if not arguments.no_sparse:
        print_sparse()


if __name__ == "__main__":
    main()
