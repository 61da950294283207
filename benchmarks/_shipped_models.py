"""The pretrained models of shipping.py, each with its data and its measure of quality."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable

import _common
import _language_models as language
import _models
import numpy as np

# Photographs that come with scikit-image and scikit-learn. None is in both lists.
CALIBRATION_PHOTOS = "astronaut", "rocket", "china", "motorcycle"
TEST_PHOTOS = "chelsea", "coffee", "flower", "coins", "camera", "hubble_deep_field"
CALIBRATION_CROPS, TEST_CROPS = 48, 192
SHORT_INPUT = 16  # Tokens.


@dataclasses.dataclass(frozen=True)
class Subject:
    """`load(folder)` gives the model, and inputs by name to calibrate and to test with.

    Attributes:
        data: The option of shipping.py that names the folder, if it needs one.
        target_bytes: The goal, if it is not 4 bits.
    """

    load: Callable
    quality: str
    data: str | None = None
    target_bytes: int | None = None

    @property
    def goal(self):
        return {"target_bytes": self.target_bytes} if self.target_bytes else {"bits": 4}


def photograph(name):
    import skimage
    import sklearn.datasets

    if name in ("china", "flower"):
        return sklearn.datasets.load_sample_image(f"{name}.jpg")
    image = (
        skimage.data.stereo_motorcycle()[0]
        if name == "motorcycle"
        else getattr(skimage.data, name)()
    )
    return image if image.ndim == 3 else np.dstack([image] * 3)


def crops(names, count, size):
    """Squares of a third to all of the photographs' height, half of them mirrored."""
    import tensorflow as tf

    rng, photos, found = np.random.default_rng(0), list(map(photograph, names)), []
    for i in range(count):
        photo = photos[i % len(photos)]
        side = int(min(photo.shape[:2]) * rng.uniform(1 / 3, 1))
        top, left = (rng.integers(n - side + 1) for n in photo.shape[:2])
        square = photo[top : top + side, left : left + side][:, :: rng.choice([1, -1])]
        found.append(tf.image.resize(square, (size, size), antialias=True))
    return np.stack(found)


def with_photographs(model, prepare, size=224):
    both = crops(CALIBRATION_PHOTOS, CALIBRATION_CROPS, size), crops(TEST_PHOTOS, TEST_CROPS, size)
    return model, *({"images": np.asarray(prepare(each), "float32")} for each in both)


def classifier(preset, folder):
    import keras_hub

    model = keras_hub.models.ImageClassifier.from_preset(f"hf://timm/{preset}")
    prepare, model.preprocessor = model.preprocessor, None
    return with_photographs(model, prepare)


def dinov2(folder):
    import keras_hub

    model = keras_hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=(224, 224, 3)
    )
    mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # ImageNet's.
    return with_photographs(model, lambda pixels: (pixels / 255 - mean) / deviation)


def mlperf_classifier(file, white, folder):
    import weightbook as wb

    model = wb.load_model(pathlib.Path(folder, file))
    return with_photographs(model, lambda pixels: pixels * (white / 255), model.input_shape[1])


def mlperf_wake_word(folder):
    import weightbook as wb

    x = np.load(pathlib.Path(folder, "calibration_samples.npz"))["specs"].astype("float32")
    return wb.load_model(pathlib.Path(folder, "str_ww_ref_model.h5")), {"x": x[::2]}, {"x": x[1::2]}


def mlperf_anomalies(folder):
    import weightbook as wb

    rows = np.fromfile(pathlib.Path(folder, "normal_id_01_00000000_hist_librosa.bin"), "float32")
    x = np.lib.stride_tricks.sliding_window_view(rows, 5 * 128)[::128]
    half = len(x) // 2  # The two parts share no row.
    return wb.load_model(pathlib.Path(folder, "ad01.h5")), {"x": x[:half]}, {"x": x[half + 4 :]}


def minilm(wikitext):
    model = language.minilm(48)
    prepare, model.preprocessor = model.preprocessor, None
    calibration, test = (
        {name: np.asarray(x, "int32") for name, x in prepare(texts).items()}
        for texts in (
            language.sentences(wikitext, "valid", 512),
            language.sentences(wikitext, "test", 500),
        )
    )
    return model, calibration, test


def distilgpt2(wikitext):
    calibration = language.gpt2_sequences(wikitext, "valid")[: language.gpt2_calibration()]
    test = language.gpt2_sequences(wikitext, "test")
    return language.gpt2(), language.gpt2_inputs(calibration), language.gpt2_inputs(test)


def stand_in():
    """At the tiny size, this takes the place of every model but the language models."""
    import keras

    stack = _models.tiny_cnn(keras, (16, 16, 3))
    model = keras.Model(stack.inputs[0], stack.outputs[0])  # `as_input` needs `model.input`.
    images, _ = _models.random_examples(model, 12)
    return model, {"images": images[:8]}, {"images": images[8:]}


SUBJECTS = {
    "mobilenetv3": Subject(functools.partial(classifier, "mobilenetv3_small_100.lamb_in1k"), "KL"),
    "resnet18": Subject(functools.partial(classifier, "resnet18.a1_in1k"), "KL"),
    "dinov2": Subject(dinov2, "cosine"),
    "minilm": Subject(minilm, "cosine", "wikitext"),
    "distilgpt2": Subject(distilgpt2, "perplexity", "wikitext", 50_000_000),
    "tiny-resnet8": Subject(
        functools.partial(mlperf_classifier, "pretrainedResnet.h5", 255), "KL", "mlperf_tiny"
    ),
    "tiny-vww": Subject(functools.partial(mlperf_classifier, "vww_96.h5", 1), "KL", "mlperf_tiny"),
    "tiny-wake-word": Subject(mlperf_wake_word, "KL", "mlperf_tiny"),
    "tiny-anomalies": Subject(mlperf_anomalies, "error", "mlperf_tiny"),
}


def load(name, folder):
    subject = SUBJECTS[name]
    return stand_in() if _common.is_tiny() and subject.data != "wikitext" else subject.load(folder)


def as_input(model, named):
    """The inputs as the model takes them."""
    return named if isinstance(model.input, dict) else next(iter(named.values()))


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def score(quality, outputs, inputs, expected):
    """For one input. A perplexity is the exponential of the mean of these."""
    if quality == "perplexity":
        ids = inputs["token_ids"][0, 1:]
        return -log_softmax(outputs[0, :-1])[np.arange(len(ids)), ids].mean()
    if quality == "error":
        return np.linalg.norm(outputs - expected) / np.linalg.norm(expected)
    if quality == "cosine":  # The mean over the tokens, if there is a vector for each.
        norms = np.linalg.norm(outputs, axis=-1) * np.linalg.norm(expected, axis=-1)
        return ((outputs * expected).sum(-1) / norms).mean()
    if expected.min() >= 0 and np.isclose(expected.sum(), 1):
        # An int8 softmax gives zeros. Half of its step keeps the divergence finite.
        outputs, expected = (np.log(np.maximum(each, 1 / 512)) for each in (outputs, expected))
    return (np.exp(log_softmax(expected)) * (log_softmax(expected) - log_softmax(outputs))).sum()


def judge(original, quality, test):
    """A function that gives a Keras model's mean `score` on the test inputs, as text."""
    import tensorflow as tf

    count, size = len(next(iter(test.values()))), 1 if quality == "perplexity" else 32
    batches = [{name: x[i : i + size] for name, x in test.items()} for i in range(0, count, size)]

    def outputs(model):
        call = tf.function(lambda x: model(as_input(original, x)))
        return (y[None] for batch in batches for y in call(batch).numpy())

    def mean_score(model):
        expected = [None] * count if quality == "perplexity" else outputs(original)
        inputs = ({name: x[i : i + 1] for name, x in test.items()} for i in range(count))
        mean = np.mean(
            [score(quality, *each) for each in zip(outputs(model), inputs, expected, strict=True)]
        )
        return f"{np.exp(mean):.2f}" if quality == "perplexity" else f"{mean:.4f}"

    return mean_score
