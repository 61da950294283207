"""Accuracy of a clustered Fashion-MNIST CNN before and after fine-tuning, beside tfmot's."""

import argparse
import pathlib
import statistics
import tempfile

import _common
import numpy as np

WEIGHTS = pathlib.Path(__file__).parent / "data" / "fashion_cnn_weights.npz"
NAMES = "plain", "weightbook", "compress", "tfmot"


def trained_model(keras):
    layers, model = keras.layers, keras.Sequential([keras.Input((28, 28, 1))])
    for filters in 16, 32:
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10):
        model.add(layer)
    model.set_weights(list(np.load(WEIGHTS).values()))
    return model


def measure(name, clusters, data, seeds):
    keras, cluster, strip = _common.library(name)
    data = np.load(data)
    train, test = (data["x"], data["y"]), (data["test_x"], data["test_y"])

    def accuracy(model):
        return 100 * np.mean(model.predict(test[0], 500, verbose=0).argmax(-1) == test[1])

    def reloaded(model):
        """`compress` is judged on the model that is loaded back from its packed file."""
        if name != "compress":
            return model
        with tempfile.TemporaryDirectory() as folder:
            wb.export.save_packed(model, path := pathlib.Path(folder, "model.safetensors"))
            return wb.export.load_packed(path)

    if name == "compress":
        import weightbook as wb

        def cluster(model, k):
            return wb.compress(model, bits=(k - 1).bit_length(), calibration_data=train[0][:512])

    results = []
    for k in clusters:
        before, after = accuracy(reloaded(cluster(trained_model(keras), k))), []
        for seed in range(seeds):
            model = cluster(trained_model(keras), k)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.Adam(1e-4), loss, jit_compile=False)
            # Both libraries see the same batches.
            order = np.random.default_rng(seed).permutation(len(train[0]))
            model.fit(train[0][order], train[1][order], 128, shuffle=False, verbose=0)
            after.append(accuracy(strip(model)))
        results.append((before, after))
    return results


def main():
    from weightbook.cli import _fashion

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=pathlib.Path, help="the folder of Fashion-MNIST's IDX files")
    parser.add_argument("--clusters", type=int, nargs="+", default=[2, 4, 16])
    parser.add_argument("--seeds", type=int, default=3, help="runs, each with its own shuffle")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()

    (x, y), (test_x, test_y) = _fashion.load(arguments.data)
    with tempfile.NamedTemporaryFile(suffix=".npz") as data:
        np.savez(data.name, x=x, y=y, test_x=test_x, test_y=test_y)
        _common.print_machine()
        _common.print_header("", "k", "before fine-tuning", "after", "lowest to highest")
        for name in arguments.only:
            clusters = [""] if name == "plain" else arguments.clusters
            results = _common.in_process(measure, name, clusters, data.name, arguments.seeds)
            for k, (before, after) in zip(clusters, results, strict=True):
                spread = f"{min(after):.2f} to {max(after):.2f}"
                _common.print_row(
                    name, k, f"{before:.2f}%", f"{statistics.mean(after):.2f}%", spread
                )


if __name__ == "__main__":
    main()
