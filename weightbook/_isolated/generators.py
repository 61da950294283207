"""Runs a generator in its own runtime: in a `Child` to measure it, or directly to stream text."""

import abc
import functools
import importlib.util
import io
import json
import os
import pathlib
import random
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# Speeds are those of a prompt of so many tokens, and of so many after it.
_TIMED_PROMPT, _TIMED_STEPS, _TIMED_ROUNDS = 256, 64, 3
# With a temperature, a token is drawn from so many of the likeliest.
_TOP_K = 50


class Generator(abc.ABC):
    """`threads` is None for the runtime's own choice.

    Attributes:
        EXTRA, PACKAGES: The extra that it needs, and the package of each module in that.
        length: The most tokens that a prompt and its continuation may have.
        start: The tokens that go before every text.
    """

    NAME: str
    EXTRA: str
    PACKAGES: Mapping[str, str]
    length: int
    start: list[int]
    has_template: bool

    @abc.abstractmethod
    def __init__(self, path: str, threads: int | None = 1) -> None: ...

    @staticmethod
    def of(path: str) -> "type[Generator] | None":
        """The class that runs this file or folder, if it is a generator."""
        if os.path.isfile(os.path.join(path, OnnxGenerator.CONFIG)):
            return OnnxGenerator
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return LiteRTGenerator if file.read(8) == b"LITERTLM" else None
        return None

    @classmethod
    def is_installed(cls) -> bool:
        return all(map(importlib.util.find_spec, cls.PACKAGES))

    @classmethod
    def check_installed(cls) -> None:
        if not cls.is_installed():
            packages = " ".join(cls.PACKAGES.values())
            raise ImportError(f"{cls.NAME} needs the extra `{cls.EXTRA}`: pip install {packages}")

    def chat_text(self, message: str) -> str | None:
        """What the model reads for a user's message, if there is a chat template."""
        return self.detokenize(self._prompt_tokens(message, True)) if self.has_template else None

    def limits(self) -> tuple[int, list[int]]:
        return self.length, self.start

    def stream(
        self, prompt: str, is_chat: bool, count: int | None, temperature: float
    ) -> Iterator[str]:
        """The text of up to `count` more tokens, piece by piece."""
        if is_chat and not self.has_template:
            raise ValueError("This generator has no chat template. Give it a text to continue.")
        given = len(self._prompt_tokens(prompt, is_chat))
        if not 0 < given < self.length:
            raise ValueError(
                f"The prompt has {given} tokens, and this generator takes 1 to {self.length - 1}. "
                "Change the prompt, or write the generator again with another max_length."
            )
        room = self.length - given
        return self._stream(prompt, is_chat, min(count or room, room), temperature)

    def speeds(self) -> tuple[float, float]:
        """The tokens a second, of a prompt and of the steps after it."""
        prompt, steps = min(_TIMED_PROMPT, self.length // 2), min(_TIMED_STEPS, self.length // 4)
        _, *rounds = self._speeds(prompt, steps, 1 + _TIMED_ROUNDS)
        prefill, decode = map(statistics.median, zip(*rounds, strict=True))
        return prefill, decode

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Without `start`."""

    @abc.abstractmethod
    def detokenize(self, tokens: list[int]) -> str: ...

    @abc.abstractmethod
    def logits(self, tokens: list[int], first: int) -> np.ndarray:
        """Those after each token from `first` on, one step at a time. The others are the prompt."""

    def scores(self, prompt: str, text: str) -> list[float]:
        """The log-probability of each of the text's tokens, after the prompt."""
        given, tokens = self._prompt_tokens(prompt, False), self.tokenize(text)
        return log_probabilities(self.logits(given + tokens[:-1], len(given) - 1), tokens).tolist()

    @abc.abstractmethod
    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]: ...

    @abc.abstractmethod
    def _stream(
        self, prompt: str, is_chat: bool, count: int, temperature: float
    ) -> Iterator[str]: ...

    @abc.abstractmethod
    def _speeds(self, prompt: int, steps: int, rounds: int) -> Iterator[tuple[float, float]]: ...


class LiteRTGenerator(Generator):
    NAME, EXTRA = "LiteRT-LM", "litert-lm"
    PACKAGES: Mapping[str, str] = {
        "ai_edge_litert": "ai-edge-litert",
        "litert_lm": "litert-lm-api",
        "litert_lm_builder": "litert-lm-builder",
    }

    def __init__(self, path: str, threads: int | None = 1) -> None:
        import litert_lm
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
        self._library, self._path, self._threads = litert_lm, path, threads
        metadata = LlmMetadata.FromString(self._section("LlmMetadataProto"))
        self.length, self.start = metadata.max_num_tokens, [*metadata.start_token.token_ids.ids]
        self.has_template = bool(metadata.jinja_prompt_template)
        # By default the runtime leaves a copy of the weights beside the file.
        self._options = {"backend": litert_lm.Backend.CPU(thread_count=threads)}
        self._options["cache_dir"] = ":memory"

    def tokenize(self, text: str) -> list[int]:
        return self._engine.tokenize(text)

    def detokenize(self, tokens: list[int]) -> str:
        return self._engine.detokenize(tokens)

    def logits(self, tokens: list[int], first: int) -> np.ndarray:
        """LiteRT-LM does not show them. So LiteRT, which it runs on, gets the same calls."""
        prefill, decode = self._signatures
        details = prefill.get_input_details()
        state = {name: np.zeros(port["shape"], port["dtype"]) for name, port in details.items()}
        size, mask = state["tokens"].size, state["mask"]

        def call(signature: Any, start: int, end: int, size: int) -> Any:
            padding = 0, size - (end - start)
            state["tokens"] = np.pad(np.array(tokens[start:end], np.int32), padding)[None]
            state["input_pos"] = np.pad(np.arange(start, end, dtype=np.int32), padding)
            state.update(signature(**state | {"mask": mask[:, :, :size]}))
            return state.pop("logits", None)

        for start in range(0, first, size):
            call(prefill, start, min(start + size, first), size)
        found = [call(decode, i, i + 1, 1).ravel() for i in range(first, len(tokens))]
        return np.stack(found)

    def scores(self, prompt: str, text: str) -> list[float]:
        with self._engine.create_session(apply_prompt_template=False) as session:
            session.run_prefill([prompt])
            return session.run_text_scoring([text], store_token_lengths=True).token_scores[0]

    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]:
        if is_chat:
            with self._engine.create_conversation() as conversation:
                prompt = conversation.render_message_to_string(prompt)
        return self.start + self.tokenize(prompt)

    def _stream(self, prompt: str, is_chat: bool, count: int, temperature: float) -> Iterator[str]:
        sampler = self._library.SamplerConfig(
            _TOP_K if temperature else 1, 1.0, temperature or 1.0, random.getrandbits(31)
        )
        options = {"sampler_config": sampler, "max_output_tokens": count}
        if is_chat:
            with self._engine.create_conversation(**options) as conversation:
                for message in conversation.send_message_async(prompt):
                    yield from (part.get("text", "") for part in message["content"])
            return
        with self._engine.create_session(apply_prompt_template=False, **options) as session:
            session.run_prefill([prompt])
            try:
                yield from (response.texts[0] for response in session.run_decode_async())
            finally:
                session.cancel_process()

    def _speeds(self, prompt: int, steps: int, rounds: int) -> Iterator[tuple[float, float]]:
        counts = {"prefill_tokens": prompt, "decode_tokens": steps}
        with self._library.Benchmark(self._path, **self._options, **counts) as benchmark:
            for found in (benchmark.run() for _ in range(rounds)):
                yield found.last_prefill_tokens_per_second, found.last_decode_tokens_per_second

    @functools.cached_property
    def _engine(self) -> Any:
        return self._library.Engine(self._path, **self._options)

    @functools.cached_property
    def _signatures(self) -> list[Any]:
        from ai_edge_litert.interpreter import Interpreter

        graph = Interpreter(model_content=self._section("TFLiteModel"), num_threads=self._threads)
        names = sorted(graph.get_signature_list(), key="decode".__eq__)
        return [graph.get_signature_runner(name) for name in names[-2:]]

    def _section(self, kind: str) -> bytes:
        from litert_lm_builder import litertlm_peek
        from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType

        listed = litertlm_peek.read_litertlm_header(self._path, io.StringIO()).SectionMetadata()
        for section in map(listed.Objects, range(listed.ObjectsLength())):
            if section.DataType() == getattr(AnySectionDataType, kind):
                with open(self._path, "rb") as file:
                    file.seek(section.BeginOffset())
                    return file.read(section.EndOffset() - section.BeginOffset())
        raise ValueError(f"it has no {kind}")


class OnnxGenerator(Generator):
    NAME, EXTRA, CONFIG = "onnxruntime-genai", "onnx-genai", "genai_config.json"
    PACKAGES: Mapping[str, str] = {"onnxruntime_genai": "onnxruntime-genai"}

    def __init__(self, path: str, threads: int | None = 1) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config, options = genai.Config(path), {"intra_op_num_threads": threads or 0}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._library, self._model = genai, genai.Model(config)
        self._tokenizer = genai.Tokenizer(self._model)
        self._tokenizer.update_options(add_special_tokens="false", skip_special_tokens="false")
        model = json.loads(pathlib.Path(path, self.CONFIG).read_bytes())["model"]
        settings = json.loads(pathlib.Path(path, "tokenizer_config.json").read_bytes())
        self.length, self.has_template = model["context_length"], "chat_template" in settings
        self.start = [model["bos_token_id"]] if settings.get("add_bos_token") else []

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).tolist()

    def detokenize(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(np.array(tokens, np.int32))

    def logits(self, tokens: list[int], first: int) -> np.ndarray:
        generator, found = self._generator(), []
        for part in tokens[: first + 1], *([token] for token in tokens[first + 1 :]):
            generator.append_tokens(np.array(part, np.int32))
            found.append(generator.get_logits().ravel().copy())
        return np.stack(found)

    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]:
        if not is_chat:
            return self.start + self.tokenize(prompt)
        messages = json.dumps([{"role": "user", "content": prompt}])
        return self.tokenize(self._tokenizer.apply_chat_template(messages))

    def _stream(self, prompt: str, is_chat: bool, count: int, temperature: float) -> Iterator[str]:
        tokens, text = self._prompt_tokens(prompt, is_chat), self._tokenizer.create_stream()
        options = {"do_sample": True, "temperature": temperature, "top_k": _TOP_K}
        generator = self._generator(**options if temperature else {})
        generator.append_tokens(np.array(tokens, np.int32))
        for _ in range(count):
            generator.generate_next_token()
            if (token := generator.get_next_tokens()[0]) in self._tokenizer.eos_token_ids:
                return
            yield text.decode(token)

    def _speeds(self, prompt: int, steps: int, rounds: int) -> Iterator[tuple[float, float]]:
        for generator in (self._generator(min_length=self.length) for _ in range(rounds)):
            times = [time.perf_counter()]
            generator.append_tokens(np.arange(prompt, dtype=np.int32) % 2)
            generator.generate_next_token()  # This one only picks from the prompt's logits.
            times.append(time.perf_counter())
            for _ in range(steps):
                generator.generate_next_token()
            yield prompt / (times[1] - times[0]), steps / (time.perf_counter() - times[1])

    def _generator(self, **options: Any) -> Any:
        parameters = self._library.GeneratorParams(self._model)
        parameters.set_search_options(**options)
        return self._library.Generator(self._model, parameters)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def log_probabilities(logits: np.ndarray, tokens: Any) -> np.ndarray:
    """Of each token, by its row of `logits`."""
    return log_softmax(logits)[np.arange(len(tokens)), tokens]
