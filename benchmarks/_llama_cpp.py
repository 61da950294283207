"""llama.cpp's side of generating.py: a model's GGUF files, their divergence and their speed.

llama.cpp's own converter needs PyTorch, so `convert` writes the float file with the package `gguf`.
"""

import json
import pathlib
import re
import subprocess

import numpy as np

_LLAMA_PARTS = {
    "self_attn.q_proj": "num_attention_heads",
    "self_attn.k_proj": "num_key_value_heads",
}
_AS_COMPARE = "--ctx-size", 512, "--chunks"


def convert(preset, path):
    """For a GPT-2 or a Llama model whose tokenizer has byte pairs, and whose table is tied."""
    import gguf
    import ml_dtypes  # noqa: F401  NumPy then knows bfloat16.
    import safetensors.numpy
    from huggingface_hub import hf_hub_download

    def file(name):
        return pathlib.Path(hf_hub_download(preset.removeprefix("hf://"), name))

    config = json.loads(file("config.json").read_bytes())
    is_llama = config["model_type"] == "llama"
    writer = gguf.GGUFWriter(path, config["model_type"])
    if is_llama:
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
    else:
        layers, width = config["n_layer"], config["n_embd"]
        writer.add_context_length(config["n_positions"])
        writer.add_feed_forward_length(4 * width)
        writer.add_head_count(config["n_head"])
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_block_count(layers)
    writer.add_embedding_length(width)

    ids = json.loads(file("vocab.json").read_bytes())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if is_llama else "gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_merges(file("merges.txt").read_text("utf-8").splitlines()[1:])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], layers)
    for name, values in safetensors.numpy.load_file(file("model.safetensors")).items():
        if name.endswith(".attn.bias"):  # GPT-2's causal mask.
            continue
        values = values.astype(np.float32)
        for part, heads in _LLAMA_PARTS.items():
            if part in name:  # llama.cpp rotates neighbours, and not the halves of a head.
                values = values.reshape(config[heads], 2, -1, width).swapaxes(1, 2)
                values = values.reshape(-1, width)
        values = values.T if not is_llama and ".h." in name else values
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Anchor:
    """One model's files in a folder. `programs` is the folder of llama-quantize and the others."""

    def __init__(self, programs, preset, wikitext, folder):
        self._programs, self._folder = programs, folder
        self._float, self._matrix = folder / "float.gguf", folder / "importance.gguf"
        logits, text = folder / "logits.bin", pathlib.Path(wikitext)
        self._scoring = *_AS_COMPARE, 6, "-f", text / "test.txt", "--kl-divergence-base", logits
        if not self._matrix.exists():
            convert(preset, self._float)
            self._run("perplexity", "-m", self._float, *self._scoring)
            options = *_AS_COMPARE, 16, "-f", text / "valid.txt", "-o", self._matrix
            self._run("imatrix", "-m", self._float, *options)

    def path(self, recipe):
        return self._folder / f"{recipe.replace(' ', '')}.gguf"

    def measure(self, recipe):
        """A recipe is a type's name, after any flags of llama-quantize."""
        *flags, kind = recipe.split()
        path = self.path(recipe)
        self._run("quantize", "--imatrix", self._matrix, *flags, self._float, path, kind)
        output = self._run("perplexity", "-m", path, *self._scoring, "--kl-divergence")

        def mean(name):
            return float(re.search(rf"Mean +{re.escape(name)} *: *([\d.]+)", output)[1])

        return {
            "bytes": path.stat().st_size,
            "divergence": mean("KLD"),
            "perplexity": [mean("PPL(base)"), mean("PPL(Q)")],
        }

    def speeds(self, recipe):
        """As `compare` takes them: a prompt of 256 tokens, and 64 steps after it."""
        found = []
        for sizes in "-p 256 -n 0", "-p 0 -n 64 -d 256":
            options = f"{sizes} -t 1 -r 3 -o jsonl".split()
            output = self._run("bench", "-m", self.path(recipe), *options)
            found.append(float(np.median(json.loads(re.search("{.*}", output)[0])["samples_ts"])))
        return found

    def _run(self, name, *arguments):
        command = pathlib.Path(self._programs, f"llama-{name}"), *map(str, arguments)
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise SystemExit(f"llama-{name} failed:\n{process.stderr[-3000:]}")
        return process.stdout + process.stderr
