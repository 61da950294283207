"""Reads what a Hugging Face model's folder says beside its weights, and keras-hub leaves out."""

import json
import os
import pathlib
from typing import Any

# At 4 bits, more would hardly fit into the 2 GB of a runtime's file.
MAX_WEIGHTS = 3_500_000_000


def too_large(name: str, count: int) -> ValueError:
    return ValueError(
        f"{name} has {count / 1e9:.1f} billion weights, and compress takes up to "
        f"{MAX_WEIGHTS / 1e9:g} billion. Choose a smaller model."
    )


def weight_count(preset: str) -> int:
    """About how many it has, without reading them. It is 0 unless they take several files."""
    index = _json(preset, "model.safetensors.index.json").get("metadata", {})
    config = settings(preset)
    width = 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2
    return index.get("total_parameters") or index.get("total_size", 0) // width


def settings(preset: str, kind: str = "") -> dict[str, Any]:
    """Those of `config.json`, or of `{kind}_config.json`. They are empty if the file is missing."""
    return _json(preset, f"{kind}_config.json" if kind else "config.json")


def _json(preset: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_read(preset, name) or "{}"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} of {preset} is damaged ({error}). Get it again.") from None


def chat_template(preset: str) -> str | None:
    if own := _read(preset, "chat_template.jinja"):
        return own
    found = settings(preset, "tokenizer").get("chat_template")
    if isinstance(found, list):  # One for each purpose.
        return next((each["template"] for each in found if each["name"] == "default"), None)
    return found


def tokenizer_rules(preset: str) -> str | None:
    """The `tokenizer.json` of Hugging Face's format. A Keras preset has another of that name."""
    found = _json(preset, "tokenizer.json")
    unwanted = dict.fromkeys(("post_processor", "truncation", "padding"))
    return json.dumps(found | unwanted) if "pre_tokenizer" in found else None


def has_files(preset: str) -> bool:
    """Whether it is one that this module can read."""
    return preset.startswith("hf://") or os.path.isdir(preset)


def _read(preset: str, name: str) -> str | None:
    if not has_files(preset):
        raise ValueError(f"preset must be an hf:// address or a folder; got {preset}.")
    path = pathlib.Path(preset, name)
    if preset.startswith("hf://"):
        from huggingface_hub import errors, hf_hub_download

        try:
            path = pathlib.Path(hf_hub_download(preset.removeprefix("hf://"), name))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The hub's client has many classes of error.
            cause = " ".join(str(error).split())[:400]
            raise ValueError(f"Cannot open {preset}: {cause}") from error
    return path.read_text("utf-8-sig") if path.exists() else None
