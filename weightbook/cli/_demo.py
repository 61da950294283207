"""`weightbook demo`: trains, clusters, fine-tunes and exports a small image classifier."""

import contextlib
import importlib.util
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from weightbook import clustering, compression, export
from weightbook._base import leftovers, terminal
from weightbook.cli import _fashion

_CLUSTERS = 8
_REPLICAS = 2
# Counted in images, so that the full set takes about as long as the sample.
_TRAINING_IMAGES, _TUNING_IMAGES = 100_000, 15_000
# The data repeats, so an epoch is only how often the loss is shown.
_IMAGES_PER_EPOCH = 10_000
_BATCH_SIZE, _PREDICTION_BATCH_SIZE = 128, 250
_CALIBRATION_IMAGES = 512


def run(data: Path | None, output: Path | None) -> None:
    train, test = _fashion.load(data or _fashion.SAMPLE)
    output = output or _unused_path(Path("weightbook-demo"))
    with _staging_folder(output) as folder:
        strategy = _two_replicas()
        keras.utils.set_random_seed(0)
        print(f"Fashion-MNIST (Zalando): {len(train[0]):,} training images, {len(test[0]):,} test")

        print("\n1. Training a small CNN")
        model = _fashion.cnn()
        _fit(model, train, 2e-3, _TRAINING_IMAGES)
        # Stripping drops the optimizer, which would make the original look three times larger.
        clustering.strip_clustering(model).save(folder / "original.keras")

        print(f"\n2. Clustering each kernel to {_CLUSTERS} values")
        with strategy.scope():
            clustered = clustering.cluster_weights(model, _CLUSTERS)
        print(clustering.report(clustered))
        print(f"Accuracy before fine-tuning: {_accuracy(clustered, test):.1%}")

        print(f"\n3. Fine-tuning on {strategy.num_replicas_in_sync} replicas")
        with strategy.scope():
            _fit(clustered, train, 1e-4, _TUNING_IMAGES)

        print("\n4. Stripping, and exporting")
        clustering.strip_clustering(clustered).save(folder / "stripped.keras")
        export.save_packed(clustered, folder / "packed.safetensors")
        files = ["original.keras", "stripped.keras", "packed.safetensors"]
        if importlib.util.find_spec("ai_edge_litert"):
            files += _write_for_litert(model, clustered, train[0][:_CALIBRATION_IMAGES], folder)
        else:
            print("  No LiteRT file: that needs the extra `litert` (pip install ai-edge-litert).")
        _print_files(model, [folder / name for name in files], test)
    print(f"\nEach file was opened again and measured. They are in {output}")


def _unused_path(path: Path) -> Path:
    """`path` or, if that exists, the same with the first free number."""
    numbered = (path.with_name(f"{path.name}-{n}") for n in itertools.count(2))
    return next(p for p in itertools.chain([path], numbered) if not p.exists())


@contextlib.contextmanager
def _staging_folder(output: Path) -> Iterator[Path]:
    """A folder whose files move to `output` once all are written, so a failure leaves none."""
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} is in use. Give --output a new or empty folder.")
    output.parent.mkdir(parents=True, exist_ok=True)
    home = output if output.exists() else output.parent
    with leftovers.temporary_folder(home) as folder:
        yield Path(folder)
        with leftovers.uninterrupted():
            output.mkdir(exist_ok=True)
            for file in Path(folder).iterdir():
                file.replace(output / file.name)


def _two_replicas() -> tf.distribute.Strategy:
    """Two GPUs if there are two, and otherwise two logical devices on the CPU."""
    kind = "GPU"
    if len(tf.config.list_physical_devices(kind)) < _REPLICAS:
        kind = "CPU"
        tf.config.set_visible_devices([], "GPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * _REPLICAS
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices(kind)[0], halves)
    return tf.distribute.MirroredStrategy([f"{kind}:{i}" for i in range(_REPLICAS)])


def _fit(model: keras.Model, train: _fashion.Split, learning_rate: float, images: int) -> None:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(learning_rate), loss, jit_compile=False)
    # Whole batches, so that each replica gets an equal share.
    batches = (
        tf.data.Dataset.from_tensor_slices(train).shuffle(len(train[0])).repeat().batch(_BATCH_SIZE)
    )
    epochs = max(1, images // _IMAGES_PER_EPOCH)

    with terminal.progress("  Epoch", epochs) as update:
        callback = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: update(epoch + 1, f"loss {logs['loss']:.3f}")
        )
        steps = images // epochs // _BATCH_SIZE
        model.fit(batches, epochs=epochs, steps_per_epoch=steps, verbose=0, callbacks=[callback])


def _write_for_litert(
    model: keras.Model, clustered: keras.Model, images: np.ndarray, folder: Path
) -> list[str]:
    export.save_litert(clustered, folder / "packed.tflite")
    print("\n5. Compressing the original for LiteRT's integer kernels, with no training")
    fast = compression.compress(model, bits=4, calibration_data=images, runtime="litert")
    export.save_litert(fast, folder / "fast.tflite", calibration_data=images)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no clustered weight")
        export.save_litert(model, folder / "float.tflite", encoding="dense")
    return ["packed.tflite", "float.tflite", "fast.tflite"]


def _accuracy(model: keras.Model, test: _fashion.Split) -> float:
    logits = model.predict(test[0], _PREDICTION_BATCH_SIZE, verbose=0)
    return float(np.mean(logits.argmax(-1) == test[1]))


def _print_files(model: keras.Model, paths: list[Path], test: _fashion.Split) -> None:
    rows, original_size = [], paths[0].stat().st_size
    for path in terminal.track("Measuring", paths, lambda path: path.name):
        metrics = [keras.metrics.SparseCategoricalAccuracy("accuracy")]
        found = compression.compare(
            model, path, *test, metrics=metrics, batch_size=_PREDICTION_BATCH_SIZE
        )
        size = found.compressed_bytes
        rows.append(
            (
                path.name,
                f"{found.metrics['accuracy'][1]:.1%}",
                f"{size / 1e3:.0f} kB",
                f"{original_size / size:.1f}x",
                f"{1e6 * (found.latency or 0):.0f} us",
                found.runtime or "",
            )
        )
    header = "file", "accuracy", "size", "smaller", "one image", "runs in"
    print()
    print(terminal.format_table(rows, header, right=(1, 2, 3, 4)))
