"""Accuracy of a clustered Fashion-MNIST CNN before and after fine-tuning, beside tfmot's."""

import statistics
import tempfile

import _common
import _models
import _processes
import numpy as np
from _common import size

NAMES = "plain", "weightbook", "compress", "tfmot"


def measure(name, clusters, data, seeds):
    keras, cluster, strip = _common.library(name)
    data = np.load(data)
    train, test = (data["x"], data["y"]), (data["test_x"], data["test_y"])

    def reloaded(model):
        """`compress` is judged on the model that is loaded back from its packed file."""
        if name != "compress":
            return model
        with _common.packed_file(model) as path:
            return wb.export.load_packed(path)

    if name == "compress":
        import weightbook as wb

        def cluster(model, k):
            images = train[0][: size(512, tiny=8)]
            return wb.compress(model, bits=(k - 1).bit_length(), calibration_data=images)

    results = []
    for k in clusters:
        before, after = _models.accuracy(reloaded(cluster(_models.cnn(keras), k)), *test), []
        for seed in range(seeds):
            model = _models.compiled(keras, cluster(_models.cnn(keras), k), 1e-4)
            # Both libraries see the same batches.
            order = np.random.default_rng(seed).permutation(len(train[0]))
            model.fit(train[0][order], train[1][order], 128, shuffle=False, verbose=0)
            after.append(_models.accuracy(strip(model), *test))
        results.append((before, after))
    return results


def main():
    parser = _common.parser(__doc__)
    _common.add_folder(parser, "data", _models.FASHION_HELP)
    parser.add_argument("--clusters", type=int, nargs="+", default=size([2, 4, 16], tiny=[4]))
    parser.add_argument(
        "--seeds", type=int, default=size(3, tiny=1), help="runs, each with its own shuffle"
    )
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()

    with tempfile.NamedTemporaryFile(suffix=".npz") as data:
        _models.save_fashion(arguments.data, data.name)
        _common.print_machine()
        _common.print_header("", "k", "before fine-tuning", "after", "lowest to highest")
        for name in arguments.only:
            clusters = [""] if name == "plain" else arguments.clusters
            results = _processes.in_process(measure, name, clusters, data.name, arguments.seeds)
            for k, (before, after) in zip(clusters, results, strict=True):
                spread = f"{min(after):.2f} to {max(after):.2f}"
                _common.print_row(
                    name, k, f"{before:.2f}%", f"{statistics.mean(after):.2f}%", spread
                )


if __name__ == "__main__":
    main()
