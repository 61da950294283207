"""Generators of tiny language models, in the stock LiteRT-LM and onnxruntime-genai."""

import json
import os
import pathlib
import re
import sys
from unittest import mock

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tokenizers
from ai_edge_litert.interpreter import Interpreter

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.export import runtimes
from tests.hub import language_models
from weightbook import _data, _isolated
from weightbook._compat import keras_hub
from weightbook._isolated import runners
from weightbook.cli import _models
from weightbook.compression._solve import grid_fitting
from weightbook.export._generator import decoder, litert_lm, vocabulary

PATHS = "model.litertlm", "folder"
PROMPT, LENGTH = "the cat sat on", 40
TEMPLATE = (
    "{% for message in messages %}{{ message['role'] + ': ' + message['content'] }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def opened(path):
    return _isolated.Generator.of(path)(path)


def logits_of(model, tokens):
    """By the model's plain call, which has no cache."""
    x = {"token_ids": np.array([tokens]), "padding_mask": np.ones((1, len(tokens)), "int32")}
    return model(x)[0].numpy()


def continued(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[-count:]


def with_plain_words(model):
    """It predicts only tokens that are whole characters, and so never stops."""
    table = model.backbone.token_embedding.reverse_embeddings
    texts = (_data.text_of(model, [i]) for i in range(language_models.SIZE))
    table.assign(table * np.array([1 if re.fullmatch("[a-z ]+", t) else 0.01 for t in texts]))
    return model


class ArchitecturesTest(CommandTestCase):
    def assertSameLogits(self, model, paths=PATHS):
        tokens = np.random.default_rng(1).integers(10, language_models.SIZE, LENGTH).tolist()
        expected = logits_of(model, tokens)
        for path in paths:
            with self.assertWarnsRegex(UserWarning, "no clustered weight"):
                wb.export.save_generator(model, path, max_length=LENGTH)
            generator = opened(path)
            for first in 0, 13, LENGTH - 1:
                self.assertAllClose(generator.logits(tokens, first), expected[first:], atol=2e-4)

    def test_gpt2(self):
        self.assertSameLogits(language_models.build("GPT2"))

    def test_llama(self):
        self.assertSameLogits(language_models.build("Llama3"))
        nodes = [node.op_type for node in onnx.load("folder/model.onnx").graph.node]
        fused = "GroupQueryAttention", "RotaryEmbedding", "Cos", "Reciprocal"
        self.assertEqual(list(map(nodes.count, fused)), [2, 4, 1, 0])

    def test_qwen(self):
        self.assertSameLogits(language_models.build("Qwen"))

    def test_gemma_with_caps_and_a_window(self):
        options = {"attention_logit_soft_cap": 3.0, "final_logit_soft_cap": 5.0}
        options |= {"use_sliding_window_attention": True, "sliding_window_size": 7}
        self.assertSameLogits(language_models.build("Gemma", **options))

    def test_mistral_whose_tokenizer_adds_a_space(self):
        self.assertSameLogits(language_models.build("Mistral", sliding_window=9), PATHS[1:])

    def test_a_prompt_that_nearly_fills_a_context_of_any_length(self):
        model = language_models.build("GPT2")
        with mock.patch.object(litert_lm, "_PREFILL_SIZE", 16):
            self.assertSameLogits(model, PATHS[:1])
        # This goes through LiteRT-LM's own loop.
        prompt = "a" + " a" * (LENGTH - 6)
        tokens = _data.start_tokens(model) + _data.tokens_of(model, f"{prompt} cat sat")
        self.assertLen(tokens, LENGTH - 2)
        expected = tf.nn.log_softmax(logits_of(model, tokens)).numpy()[[-3, -2], tokens[-2:]]
        self.assertAllClose(opened(PATHS[0]).scores(prompt, " cat sat"), expected, atol=1e-3)

    def test_what_cannot_be_a_generator_is_refused(self):
        gpt2 = language_models.build("GPT2")
        for model, path, options, message in [
            (language_models.build("Bloom"), "a", {}, "a bias or a mask of its own"),
            (self.model, "a", {}, "no keras-hub CausalLM"),
            (gpt2, "a", {"max_length": 49}, "max_length .* 48"),
            (gpt2, "a.onnx", {}, "no .onnx file"),
            (gpt2, "a", {"preset": "missing"}, "address or a folder"),
            (language_models.build("GPT2", num_heads=16), "a", {}, "multiple of 8"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                wb.export.save_generator(model, path, **options)
        self.assertEqual([path.name for path in self.directory.iterdir()], ["model.keras"])

    def test_the_check_finds_a_wrong_graph_and_a_wrong_tokenizer(self):
        model = wb.compress(language_models.build("GPT2", num_layers=1), bits=8, runtime="onnx")
        step, as_json = decoder.Decoder.step, vocabulary.Vocabulary.as_json

        def stuck(self, tokens, start, *others):  # It is wrong only late in the context.
            return step(self, tokens, tf.minimum(start, 20), *others)

        def unmerged(self):
            found = json.loads(as_json(self))
            return json.dumps(found | {"model": found["model"] | {"merges": []}})

        for cls, name, wrong, message in [
            (decoder.Decoder, "step", stuck, "differs from the model .* after 42 tokens"),
            (vocabulary.Vocabulary, "as_json", unmerged, "other tokens"),
        ]:
            with mock.patch.object(cls, name, wrong), self.assertRaisesRegex(ValueError, message):
                wb.export.save_generator(model, "folder")
        self.assertFalse(pathlib.Path("folder").exists())


class CommandsTest(CommandTestCase):
    def setUp(self):
        super().setUp()
        self.model = with_plain_words(language_models.build("Llama3"))
        self.model.save_to_preset("preset")
        pathlib.Path("text.txt").write_text(language_models.text(60))
        pathlib.Path("test.txt").write_text(language_models.text(20, seed=1))

    def generate(self, *arguments):
        """In a process of its own, which may not import TensorFlow."""
        main = "import sys, _weightbook_main as m; sys.modules['tensorflow'] = None; exit(m.main())"
        command, path = (sys.executable, "-c", main, "generate"), os.environ["PYTHONPATH"]
        return helpers.run(*command, *arguments, cwd=".", env={"PYTHONPATH": path}, check=False)

    def test_one_command_fits_a_size_and_the_result_is_scored(self):
        long_template = "{{ bos_token }}" + TEMPLATE + "{# A #}" * 2000
        pathlib.Path("preset/chat_template.jinja").write_text(long_template)
        for path, flags in zip(PATHS, ("", "--format onnx-genai"), strict=True):
            flags += " --target-size 225kB --calibration text.txt --max-length 64 --no-tuning"
            self.run_command(f"compress preset {flags} -o {path}")
            found = wb.compare(self.model, path, "test.txt")
            self.assertBetween(found.compressed_bytes, 100_000, 225_000)
            self.assertBetween(found.divergence, 1e-5, 0.05)
            self.assertGreater(min(found.prefill_speed, found.decode_speed), 0)

        generator, start = opened(path), _data.start_tokens(self.model)
        tokens = _data.tokens_of(self.model, pathlib.Path("test.txt").read_text())
        rows = [start + tokens[i : i + 31] for i in range(0, len(tokens) - 30, 31)]
        p = tf.nn.softmax([logits_of(self.model, row)[16:-1] for row in rows])
        q = tf.nn.softmax([generator.logits(row[:-1], 16) for row in rows])
        self.assertAllClose(found.divergence, np.mean(np.sum(p * np.log(p / q), -1)), rtol=1e-2)
        losses = keras.losses.sparse_categorical_crossentropy(np.array(rows)[:, 17:], q)
        self.assertAllClose(found.metrics["perplexity"][1], np.exp(np.mean(losses)), rtol=1e-3)
        output = self.run_command(f"compare preset {path} --data test.txt")
        self.assertRegex(output, r"(?s)divergence.*perplexity.*tokens a second +\d+ in a prompt")

    def test_generate_streams_the_models_own_text_with_and_without_the_template(self):
        pathlib.Path("preset/chat_template.jinja").write_text(TEMPLATE)
        for path in PATHS:
            with self.assertWarnsRegex(UserWarning, "no clustered weight"):
                wb.export.save_generator(self.model, path, max_length=64, preset="preset")
            chat = f"user: {PROMPT}<|im_end|>assistant:"
            for text, shown, flags in (PROMPT, PROMPT, ()), (chat, "", ["--chat"]):
                tokens = continued(self.model, _data.tokens_of(self.model, text), 9)
                output = self.generate(path, PROMPT, "--max-tokens", "9", *flags).stdout
                self.assertEqual(output, f"{shown}{_data.text_of(self.model, tokens)}\n")
            self.assertEqual(self.generate(path, PROMPT).returncode, 0)  # It fills the context.
            self.assertIn("takes 1 to 63", self.generate(path, "a " * 70).stderr)
        self.assertLen(list(self.directory.iterdir()), 6)  # No runtime has left a cache.

    def test_a_template_with_a_start_token_and_the_presets_stop_tokens(self):
        pathlib.Path("preset/chat_template.jinja").write_text("{{ bos_token }}" + TEMPLATE)
        prompt = f"<|begin_of_text|>user: {PROMPT}<|im_end|>assistant:"
        tokens = continued(self.model, _data.tokens_of(self.model, prompt), 9)
        stop = max(tokens, key=tokens.index)
        pathlib.Path("preset/generation_config.json").write_text(f'{{"eos_token_id": [{stop}]}}')
        self.assertGreater(tokens.index(stop), 1)
        for path in PATHS:
            with self.assertWarnsRegex(UserWarning, "no clustered weight"):
                wb.export.save_generator(self.model, path, max_length=64, preset="preset")
            expected = _data.text_of(self.model, tokens[: tokens.index(stop)])
            self.assertEqual("".join(opened(path).stream(PROMPT, True, 20, 0)), expected)

    def test_a_preset_from_hugging_face_gives_the_tokens_of_training(self):
        vocabulary, merges = language_models.byte_pairs()
        rules = tokenizers.ByteLevelBPETokenizer(vocabulary, [tuple(m.split()) for m in merges])
        os.mkdir("hf")
        rules.save("hf/tokenizer.json")
        text = "the  cat"
        own = _data.tokens_of(self.model, text)
        self.assertNotEqual(own, rules.encode(text).ids)
        for path in PATHS:
            with self.assertWarnsRegex(UserWarning, "no clustered weight"):
                wb.export.save_generator(self.model, path, max_length=16, preset="hf")
            self.assertEqual(opened(path).tokenize(text), rules.encode(text).ids)
        self.assertEqual(_data.tokens_of(self.model, text), own)
        tokenizers.ByteLevelBPETokenizer({"a": 0}, []).save("hf/tokenizer.json")
        with self.assertRaisesRegex(ValueError, "another vocabulary"):
            wb.export.save_generator(self.model, "folder", preset="hf")

    def test_bad_arguments(self):
        for line, message in [
            ("compress preset --runtime onnx -o a.litertlm", "needs --runtime litert"),
            ("compress preset --format litert-lm -o a", "ends in .litertlm"),
            ("compress preset --activations int8 -o a.litertlm", "dynamic activations"),
            ("compress preset --max-length 9 -o a.tflite", "only to a generator"),
            ("compress model.keras -o a.litertlm", "no keras-hub CausalLM"),
            ("generate model.keras hello", "is no generator"),
            ("generate missing hello", "does not exist"),
        ]:
            self.assertIn(message, self.run_command(line, status=1))

    def test_a_preset_keeps_its_epsilon_and_a_huge_one_is_refused_unread(self):
        config = pathlib.Path("preset/config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
        expected = language_models.build("Llama3", layer_norm_epsilon=0.1)
        expected.set_weights(self.model.get_weights())
        self.assertAllClose(logits_of(_models.load("preset", []), [9]), logits_of(expected, [9]))
        index = {"metadata": {"total_size": 16e9}}
        pathlib.Path("preset/model.safetensors.index.json").write_text(json.dumps(index))
        self.assertIn("8.0 billion", self.run_command("compress preset -o a.litertlm", status=1))


class PlainExportsTest(CommandTestCase):
    def test_a_model_with_its_tokenizer_converts_with_the_default_signature(self):
        model, tokens = language_models.build("Llama3"), list(range(10, 22))
        with self.assertWarnsRegex(UserWarning, "preprocessor"):
            wb.export.save_litert(wb.compress(model, bits=8, runtime="litert"), "model.tflite")
        serve = Interpreter("model.tflite").get_signature_runner()
        ids = np.array([tokens], "int32")
        (actual,) = serve(token_ids=ids, padding_mask=np.ones_like(ids)).values()
        self.assertLess(runtimes.error(actual[0], logits_of(model, tokens)), 0.1)

    def test_a_tied_llama_opens_from_its_packed_file(self):
        model = language_models.build("Llama3", tie_word_embeddings=True)
        tokens = {"bos_token": "<s>", "eos_token": "</s>", "misc_special_tokens": {"<pad>"}}
        own = type(model.preprocessor.tokenizer)(*language_models.byte_pairs(), **tokens)
        model.preprocessor = type(model.preprocessor)(own)
        small = wb.compress(model, bits=4)
        wb.export.save_packed(small, "small.safetensors")
        loaded = wb.export.load_packed("small.safetensors")
        self.assertAllClose(logits_of(loaded, [9, 10]), logits_of(small, [9, 10]), atol=1e-5)
        self.assertEqual(loaded.preprocessor.tokenizer.start_token, "<s>")
        self.assertEqual(_data.tokens_of(loaded, "a<pad>"), _data.tokens_of(model, "a<pad>"))

    def test_a_step_of_the_users_own_converts_for_onnx(self):
        small = wb.compress(language_models.build("GPT2"), bits=8, runtime="onnx")
        x = {"tokens": np.int32([[11, 12]]), "start": np.int32([3])}
        x["cache"] = helpers.normal(1, 2, 2, 8, 4, 16)

        def step(x):
            logits, _, cache = small.call_with_cache(x["tokens"], x["cache"], x["start"][0])
            return {"logits": logits, "new_cache": cache}

        specs = {name: tf.TensorSpec(each.shape, each.dtype) for name, each in x.items()}
        options = {"endpoints": {"step": (step, [specs])}, "calibration_data": {"step": x}}
        wb.export.save_onnx(small, "step.onnx", **options)
        actual = onnxruntime.InferenceSession("step.onnx").run(["logits", "new_cache"], x)
        for found, expected in zip(actual, step(x).values(), strict=True):
            self.assertLess(runtimes.error(found, expected), 0.05)

    def test_an_export_adds_a_few_times_the_weights_to_the_memory(self):
        sizes = {"vocabulary_size": 2**15, "hidden_dim": 512, "tie_word_embeddings": True}
        model = language_models.build("Llama3", **sizes)
        small = wb.compress(model, bits=8, runtime="litert", in_place=True)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # The peak counts from now on.
        before = runners._memory("VmRSS")
        wb.export.save_generator(small, "model.litertlm", max_length=64)
        self.assertLess(runners._memory("VmHWM") - before, 8 * 4 * model.count_params())


class ChannelsTest(CommandTestCase):
    def test_a_pruned_language_model_is_stored_and_still_generates(self):
        model = language_models.build("GPT2")
        text, tokens = [language_models.text(30)], list(range(10, 22))
        slim = wb.prune_channels(model, flops=0.8, calibration_data=text, tuning_steps=2)
        self.assertLess(slim.count_params(), model.count_params())
        wb.export.save_packed(small := wb.compress(slim, bits=8, runtime="onnx"), "a.safetensors")
        loaded = wb.export.load_packed("a.safetensors")
        self.assertAllClose(logits_of(loaded, tokens), logits_of(small, tokens), atol=1e-5)
        wb.export.save_generator(loaded, "folder", max_length=16)
        self.assertLess(
            runtimes.error(opened("folder").logits(tokens, 0), logits_of(slim, tokens)), 0.05
        )


class TextTest(CommandTestCase):
    def test_the_commonest_tokens_get_8_bits_and_the_others_4(self):
        sizes = {"vocabulary_size": 2**13, "num_layers": 1, "tie_word_embeddings": True}
        model, key = language_models.build("Llama3", **sizes), "token_embedding/embeddings"
        options = {"calibration_data": [language_models.text(9)], "tuning_steps": 0}
        options["overrides"] = {key: {"bits": 5, "granularity": "mixed"}}
        small, tokens = (
            wb.compress(model, bits=8, runtime="litert", **options),
            [9, 2047, 2048, 8191],
        )
        largest = np.abs(wb.clustering.codebooks(small)[key].indices - 128.0).max(1)
        self.assertAllEqual(largest > 7, np.arange(2**13) < 2**11)
        for path in PATHS:
            report = wb.export.save_generator(small, path, max_length=16)
            self.assertLess(report.file_bytes, 2**13 * (64 + 4))  # The table alone, at 8 bits.
            actual = opened(path).logits(tokens, 0)
            self.assertLess(runtimes.error(actual, logits_of(small, tokens)), 0.06)

    def test_smoothing_lowers_the_error_from_a_few_large_inputs(self):
        model, text = language_models.build("Llama3", num_layers=1), [language_models.text(30)]
        block, large = model.backbone.transformer_layers[0], np.ones(64, "float32")
        large[[3, 40]] = 200
        gamma, *kernels = block.weights[-1], *block.weights[-4:-2]
        gamma.assign(gamma * large)
        for kernel in kernels:
            kernel.assign(kernel / large[:, None])

        def divergence():
            small = wb.compress(
                model, bits=8, runtime="litert", calibration_data=text, tuning_steps=0
            )
            wb.export.save_generator(small, PATHS[0], max_length=32, check=False)
            return wb.compare(model, PATHS[0], [language_models.text(5, seed=1)]).divergence

        with mock.patch.object(grid_fitting, "_COST_POWERS", ()):
            plain = divergence()
        self.assertLess(divergence(), 0.5 * plain)

    def test_keras_hub_gives_and_takes_its_tokenizers_rules(self):
        tokenizer, text = language_models.build("Llama3").preprocessor.tokenizer, "the 1234  café"
        rules = tokenizers.Tokenizer.from_str(keras_hub.tokenizer_json(tokenizer))
        self.assertAllEqual(rules.encode(text).ids, before := tokenizer(text))
        rules.normalizer = tokenizers.normalizers.Lowercase()
        keras_hub.set_rules(tokenizer, rules)
        self.assertAllEqual(tokenizer(text.upper()), before)

    def test_a_file_is_cut_into_full_sequences_however_it_was_saved(self):
        model, text = language_models.build("GPT2", num_layers=1), language_models.text(30)
        pathlib.Path("text.txt").write_text(text, "utf-16", newline="\r\n")
        self.assertEqual(_data.running_text(model, "text.txt", ""), text)
        self.assertEqual(_data.running_text(model, text.splitlines(), ""), text)
        x, tokens = _data.sampled_sequences(model, text, 100), _data.tokens_of(model, text)
        expected = [[0, *tokens[i : i + 31]] for i in range(0, len(tokens) - 30, 31)]
        self.assertCountEqual(x["token_ids"].tolist(), expected)
        self.assertTrue(x["padding_mask"].all())

        def divergence(**options):
            small = wb.compress(model, bits=4, runtime="onnx", tuning_steps=0, **options)
            unseen = _data.sampled_sequences(model, language_models.text(30, seed=1), 8)
            return wb.compare(model, small, unseen).divergence

        self.assertLess(divergence(calibration_data="text.txt"), 0.5 * divergence())
        for data, message in ("the cat", "a text file's path"), (["a"], "only 2 tokens"):
            with self.assertRaisesRegex(ValueError, message):
                wb.compress(model, bits=4, calibration_data=data)

    def test_a_long_text_is_sampled_from_end_to_end(self):
        model = language_models.build("GPT2", num_layers=1)
        x = _data.sampled_sequences(model, "the cat " * 10**5 + "a dog " * 10**5, 16)
        texts = [_data.text_of(model, row) for row in x["token_ids"].tolist()]
        self.assertBetween(sum("dog" in text for text in texts), 4, 12)
