"""Tiny keras-hub models with random weights, through the commands and the exporters."""

import pathlib
import string

import keras
import keras_hub
import numpy as np
import tensorflow as tf
from PIL import Image

import weightbook as wb
from tests.cli.support import CommandTestCase
from tests.export import runtimes
from weightbook.cli import _models

_WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "then", "it", "ran", "off"]
_RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(_RANDOM.choice(_WORDS, 6)) for _ in range(16)]
IMAGES = _RANDOM.integers(256, size=(6, 20, 24, 3), dtype=np.uint8)


def language_model():
    tokens = ["!", "<|endoftext|>", "Ġ", *string.ascii_lowercase, "th", "the", "at"]
    tokenizer = keras_hub.models.GPT2Tokenizer(
        {token: i for i, token in enumerate(tokens)}, ["t h", "th e", "a t"]
    )
    backbone = keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 64, 128, max_sequence_length=32)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=16)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor)


def image_classifier():
    backbone = keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block")
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 5, preprocessor=preprocessor)


class PresetsTest(CommandTestCase):
    def test_a_language_model_is_compressed_from_text_and_generates(self):
        (model := language_model()).save_to_preset("preset")
        pathlib.Path("text.txt").write_text("\n".join(TEXTS))
        flags = "--bits 6 --calibration text.txt --sequence-length 16 --no-tuning"
        self.run_command(f"compress preset {flags} -o small.safetensors")
        self.assertRegex(
            self.run_command("inspect small.safetensors"), r"embeddings +32x64 .* 6 +[\d,]+"
        )
        self.assertLess(pathlib.Path("small.safetensors").stat().st_size, 2 * model.count_params())

        small = wb.export.load_packed("small.safetensors")
        self.assertIsInstance(small, keras_hub.models.GPT2CausalLM)
        expected = model.predict(TEXTS, verbose=0)
        self.assertBetween(runtimes.error(small.predict(TEXTS, verbose=0), expected), 1e-4, 0.05)
        small.compile(sampler="greedy", jit_compile=False)
        self.assertStartsWith(small.generate("the cat", max_length=12), "the cat")

    def test_a_language_model_trains_clustered_and_is_served(self):
        clustered = wb.cluster_weights(language_model(), 16)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        clustered.compile(keras.optimizers.Adam(0.01), loss, jit_compile=False)
        losses = clustered.fit(TEXTS, epochs=4, batch_size=16, verbose=0).history["loss"]
        self.assertLess(losses[-1], losses[0])
        expected = clustered.predict(TEXTS, verbose=0)
        clustered.save("clustered.keras")
        again = keras.saving.load_model("clustered.keras")
        self.assertAllClose(again.predict(TEXTS, verbose=0), expected, atol=1e-5)
        with self.assertWarnsRegex(UserWarning, "preprocessor"):  # The tokenizer runs in Python.
            wb.export.save_saved_model(clustered, "saved")
        tokens, _, _ = clustered.preprocessor(TEXTS)
        tokens["padding_mask"] = tf.cast(tokens["padding_mask"], tf.int32)  # As it is declared.
        served = tf.saved_model.load("saved").serve(tokens)
        self.assertAllClose(served, expected, atol=1e-4)

    def test_an_image_classifier_is_compressed_from_a_folder_for_litert(self):
        (model := image_classifier()).save_to_preset("preset")
        pathlib.Path("images").mkdir()
        for i, pixels in enumerate(IMAGES):
            Image.fromarray(pixels).save(f"images/{i}.png")
        flags = "--runtime litert --bits 8 --calibration images --no-tuning"
        self.run_command(f"compress preset {flags} -o small.tflite")
        self.assertLess(pathlib.Path("small.tflite").stat().st_size, 2 * model.count_params())
        (outputs,) = runtimes.run_litert("small.tflite", np.asarray(model.preprocessor(IMAGES)))
        self.assertLess(runtimes.error(outputs, model.predict(IMAGES, verbose=0)), 0.05)

    def test_a_preset_opens_as_the_first_task_that_it_has_weights_for(self):
        image_classifier().save_to_preset("task")
        self.assertIsInstance(_models.load("task", []), keras_hub.models.ImageClassifier)
        self.assertIsInstance(_models.load("task", [], "Backbone"), keras_hub.models.Backbone)
        keras_hub.models.BertBackbone(30, 1, 2, 8, 16).save_to_preset("encoder")
        self.assertIsInstance(_models.load("encoder", []), keras_hub.models.BertBackbone)

    def test_a_task_that_the_preset_cannot_fill_is_refused(self):
        image_classifier().backbone.save_to_preset("backbone")
        for task, message in ("CausalLM", "cannot open backbone"), ("X", "--task must be"):
            with self.assertRaisesRegex(ValueError, message):
                _models.load("backbone", [], task)
        model = language_model()
        model.backbone.save_to_preset("decoder")
        model.preprocessor.tokenizer.save_to_preset("decoder")
        self.assertIsInstance(_models.load("decoder", [], "CausalLM"), type(model))  # No head.

        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
        keras_hub.models.BertBackbone(len(words), 1, 2, 8, 16).save_to_preset("encoder")
        keras_hub.models.BertTokenizer(words).save_to_preset("encoder")
        with self.assertRaisesRegex(ValueError, "has no weights for the head"):
            _models.load("encoder", [], "MaskedLM")
