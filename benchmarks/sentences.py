"""How close MiniLM's sentence embeddings stay at 4 bits, beside Keras's int4.

It needs keras-hub, and WikiText-2's valid.txt and test.txt.
"""

from unittest import mock

import _common
import _language_models as language
import _processes
import _timing
import numpy as np

LENGTH, TEST = 64, 500


def methods(wb, model, texts):
    """The methods by name: two at 4 bits, and then those of --steps, which each add a feature."""

    def three_bits(granularity, steps=0):
        overrides = {"*": {"bits": 3, "granularity": granularity}}
        options = {"overrides": overrides, "tuning_steps": steps}
        return lambda: wb.compress(model, bits=3, calibration_data=texts, **options)

    def without_column_factors():
        # There is no public option for this, since it only makes the result worse.
        target = "weightbook.compression._solve.matrix.wants_column_factors"
        with mock.patch(target, return_value=False):
            return three_bits("group")()

    return {
        "compress": lambda: wb.compress(model, bits=4, calibration_data=texts),
        "compress, no data": lambda: wb.compress(model, bits=4),
        "k-means": lambda: wb.cluster_weights(model, 8),
        "weighted and compensated": three_bits("tensor"),
        "by channel": three_bits("channel"),
        "in groups, with scales": without_column_factors,
        "column factors": three_bits("group"),
        "mixed bits": three_bits("mixed"),
        "tuned": three_bits("mixed", 48),
    }


def pruning_methods(wb, model, texts):
    """The methods of --sparsity. Each pair has the same zeros and bits, and so about one size."""

    def by_magnitude(**options):
        pruned = wb.pruning.prune_low_magnitude(model, **options)
        pruned(model.preprocessor(texts[:1]), training=True)
        return wb.pruning.strip_pruning(pruned)

    def compress(source=None, **options):
        return wb.compress(source or model, calibration_data=texts, **options)

    return {
        "by magnitude, half": by_magnitude,
        "`sparsity=0.5`": lambda: compress(sparsity=0.5),
        "by magnitude, half, and then `bits=4`": lambda: compress(by_magnitude(), bits=4),
        "`sparsity=0.5, bits=4`": lambda: compress(sparsity=0.5, bits=4),
        "by magnitude, 2 in 4": lambda: by_magnitude(sparsity_m_by_n=(2, 4)),
        "`sparsity=(2, 4)`": lambda: compress(sparsity=(2, 4)),
    }


def measure(wikitext, method, count):
    import weightbook as wb

    model, texts = language.minilm(LENGTH), language.sentences(wikitext, "test", TEST)
    test, starts = model.preprocessor(texts), range(0, len(texts), 50)

    def embeddings(model):
        parts = [{name: x[i : i + 50] for name, x in test.items()} for i in starts]
        vectors = np.concatenate([model(part, training=False) for part in parts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    expected, watch = embeddings(model), _timing.Stopwatch()
    if method == "Keras int4":
        model.quantize("int4")
        size = sum(np.asarray(variable).nbytes for variable in model.weights)
        seconds = watch.seconds()
    else:
        texts = language.sentences(wikitext, "valid", count)
        clustered = (methods(wb, model, texts) | pruning_methods(wb, model, texts))[method]()
        seconds = watch.seconds()
        with _common.packed_file(clustered) as path:
            size, model = path.stat().st_size, wb.export.load_packed(path)
    cosines = (embeddings(model) * expected).sum(1)
    return size, float(cosines.mean()), float(cosines.min()), seconds


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "wikitext", language.WIKITEXT_HELP)
    parser.add_argument("--steps", action="store_true", help="what each step gains, at 3 bits")
    parser.add_argument("--sparsity", action="store_true", help="pruning, beside that by magnitude")
    arguments = parser.parse_args()
    count = 128 if arguments.steps else 512
    names = list(methods(None, None, None))
    names = names[2:] if arguments.steps else [*names[:2], "Keras int4"]
    _common.print_machine()
    _common.print_header("", "size", "mean cosine", "lowest", "time")
    for method in pruning_methods(None, None, None) if arguments.sparsity else names:
        size, mean, lowest, seconds = _processes.in_process(
            measure, arguments.wikitext, method, count
        )
        cells = f"{size / 1e6:.1f} MB", f"{mean:.4f}", f"{lowest:.4f}", f"{seconds:.0f} s"
        _common.print_row(method, *cells)


if __name__ == "__main__":
    main()
