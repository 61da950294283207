"""An evaluation's files: `NAME/step_N/state.json` while it runs, and then `results.json`.

docs/evaluation.md describes their format.
"""

import base64
import contextlib
import hashlib
import json
import os
import re
import time
from typing import Any

import numpy as np
import tensorflow as tf

from weightbook._base import files
from weightbook.distribute._evaluation.metric_runner import Progress

FORMAT_VERSION = 1
STATE, RESULTS = "state.json", "results.json"
_DIGESTS = "digest", "values"

gfile = tf.io.gfile


class UnusableError(ValueError):
    """Says why a file cannot be used. The evaluator warns of that, and starts again."""


def folder_of(root: str, step: int) -> str:
    return os.path.join(root, f"step_{step}")


def write(path: str, record: dict[str, Any]) -> None:
    content = {"version": FORMAT_VERSION, "checksum": _checksum(record), "record": record}
    files.write_bytes(path, json.dumps(content).encode())


def read(path: str) -> str:
    """The file's text, which is empty only if there is no file."""
    if not gfile.exists(path):
        return ""
    with files.readable(path) as local, open(local, errors="replace") as file:
        return file.read() or " "


def parse(path: str, text: str) -> dict[str, Any]:
    """The record in a file's text. A newer format is an error, so that it is not overwritten."""
    try:
        content = json.loads(text)
        version = int(content["version"])
        if version <= FORMAT_VERSION and content["checksum"] == _checksum(content["record"]):
            return dict(content["record"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise UnusableError("is damaged") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, and this weightbook reads up to {FORMAT_VERSION}. "
            "Upgrade weightbook, or evaluate under another name."
        )
    raise UnusableError("is damaged")


def encode(progress: Progress) -> dict[str, Any]:
    state = [base64.b64encode(np.asarray(value).tobytes()).decode() for value in progress.state]
    digests = dict(zip(_DIGESTS, map(int, progress.digest), strict=True))
    return {"batches": progress.batches, **digests, "state": state}


def decode(record: dict[str, Any], like: Progress) -> Progress:
    """The inverse of `encode`. The file holds only bytes, so `like` gives the shapes and types."""
    try:
        state = [
            np.frombuffer(base64.b64decode(text), x.dtype.as_numpy_dtype).reshape(x.shape)
            for text, x in zip(record["state"], like.state, strict=True)
        ]
        digest = tf.constant([int(record[key]) for key in _DIGESTS if key in record], tf.int64)
        return Progress(int(record["batches"]), digest, list(map(tf.constant, state)))
    except (ValueError, TypeError, KeyError) as error:
        raise UnusableError("is damaged") from error


def remove_progress(folder: str) -> None:
    """Removes the state, and the temporary files of any write that was killed."""
    for name in gfile.listdir(folder):
        if name == STATE or name.startswith(".weightbook-") or name.endswith(".tmp"):
            with contextlib.suppress(tf.errors.NotFoundError):
                path = os.path.join(folder, name)
                gfile.rmtree(path) if gfile.isdir(path) else gfile.remove(path)


def prune(root: str, older_than: float) -> list[int]:
    """Removes the progress in folders that have been idle, and returns the steps that are gone."""
    pruned = []
    for name in gfile.listdir(root) if gfile.isdir(root) else []:
        found, folder = re.fullmatch(r"step_(\d+)/?", name), os.path.join(root, name)
        if not found or not gfile.isdir(folder):
            continue
        # An evaluation that is running may remove a file at any moment.
        with contextlib.suppress(tf.errors.NotFoundError):
            paths = [os.path.join(folder, name) for name in gfile.listdir(folder)]
            written = max(gfile.stat(path).mtime_nsec for path in paths or [folder]) / 1e9
            if time.time() - written >= older_than:
                remove_progress(folder)
                if not gfile.listdir(folder):
                    gfile.rmtree(folder)
                    pruned.append(int(found[1]))
    return sorted(pruned)


def _checksum(record: Any) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
