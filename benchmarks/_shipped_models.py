"""The pretrained models of shipping.py, each with its data and its measure of quality."""

import dataclasses
import pathlib
from collections.abc import Callable

import numpy as np

# Photographs that come with scikit-image and scikit-learn. None is in both lists.
CALIBRATION_PHOTOS = "astronaut", "rocket", "china", "motorcycle", "hubble_deep_field", "camera"
TEST_PHOTOS = "chelsea", "coffee", "flower", "coins"
SHORT_INPUT = 16  # Tokens.


@dataclasses.dataclass(frozen=True)
class Subject:
    """`load(wikitext)` gives the model, its signature, and inputs to calibrate and to test with."""

    load: Callable
    goal: dict
    quality: str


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


def crops(names, count):
    """Squares of a third to all of the photographs' height, half of them mirrored."""
    import tensorflow as tf

    rng, photos, found = np.random.default_rng(0), list(map(photograph, names)), []
    for i in range(count):
        photo = photos[i % len(photos)]
        side = int(min(photo.shape[:2]) * rng.uniform(1 / 3, 1))
        top, left = (rng.integers(n - side + 1) for n in photo.shape[:2])
        square = photo[top : top + side, left : left + side][:, :: rng.choice([1, -1])]
        found.append(tf.image.resize(square, (224, 224), antialias=True))
    return np.stack(found)


def resnet(wikitext):
    import keras_hub
    import tensorflow as tf

    model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
    prepare, model.preprocessor = model.preprocessor, None
    calibration, test = crops(CALIBRATION_PHOTOS, 256), crops(TEST_PHOTOS, 128)
    signature = tf.TensorSpec([1, 224, 224, 3], name="images")
    return model, signature, np.asarray(prepare(calibration)), {"images": np.asarray(prepare(test))}


def minilm(wikitext):
    import keras_hub
    import sentences
    import tensorflow as tf

    model = keras_hub.models.TextEmbedder.from_preset(sentences.PRESET)
    prepare, model.preprocessor = model.preprocessor, None
    prepare.sequence_length = 48
    calibration, test = (
        {name: np.asarray(x, "int32") for name, x in prepare(texts).items()}
        for texts in (
            sentences.sentences(pathlib.Path(wikitext, "valid.txt"), 512),
            sentences.sentences(pathlib.Path(wikitext, "test.txt"), sentences.TEST),
        )
    )
    return model, {name: tf.TensorSpec([1, 48], "int32", name) for name in test}, calibration, test


def distilgpt2(wikitext):
    import language
    import tensorflow as tf

    def windows(name):
        ids = language.tokenizer()(pathlib.Path(wikitext, name).read_text("utf-8"))
        return np.array(ids[: len(ids) // language.LENGTH * language.LENGTH], "int32").reshape(
            -1, language.LENGTH
        )

    test = language.inputs(windows("test.txt"))
    signature = {name: tf.TensorSpec([1, None], "int32", name) for name in test}
    calibration = language.inputs(windows("valid.txt")[: language.CALIBRATION])
    return language.load(), signature, calibration, test


SUBJECTS = {
    "resnet18": Subject(resnet, {"bits": 4, "outputs": "logits"}, "KL"),
    "minilm": Subject(minilm, {"bits": 4}, "cosine"),
    "distilgpt2": Subject(distilgpt2, {"target_bytes": 50e6}, "perplexity"),
}


def log_softmax(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def score(quality, outputs, inputs, expected):
    """For one input. A perplexity is the exponential of the mean of these."""
    if quality == "perplexity":
        ids = inputs["token_ids"][0, 1:]
        return -log_softmax(outputs[0, :-1])[np.arange(len(ids)), ids].mean()
    if quality == "cosine":
        return (outputs * expected).sum() / np.linalg.norm(outputs) / np.linalg.norm(expected)
    return (np.exp(log_softmax(expected)) * (log_softmax(expected) - log_softmax(outputs))).sum()


def judge(original, quality, test):
    """A function that gives a Keras model's mean `score` on the test inputs, as text."""
    import tensorflow as tf

    count, size = len(next(iter(test.values()))), 1 if quality == "perplexity" else 32
    batches = [{name: x[i : i + size] for name, x in test.items()} for i in range(0, count, size)]

    def outputs(model):
        call = tf.function(lambda x: model(x if len(x) > 1 else next(iter(x.values()))))
        return (y[None] for batch in batches for y in call(batch).numpy())

    def mean_score(model):
        expected = [None] * count if quality == "perplexity" else outputs(original)
        inputs = ({name: x[i : i + 1] for name, x in test.items()} for i in range(count))
        mean = np.mean(
            [score(quality, *each) for each in zip(outputs(model), inputs, expected, strict=True)]
        )
        return f"{np.exp(mean):.2f}" if quality == "perplexity" else f"{mean:.4f}"

    return mean_score
