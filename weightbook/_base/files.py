"""Writes that either happen whole or leave what was there, on any file system of `tf.io.gfile`."""

import contextlib
import ctypes
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

gfile = tf.io.gfile
Path = str | os.PathLike[str]


def as_path(path: Any, argument: str = "path") -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{argument} must be a path; got {path!r}.")
    return os.fspath(path)


def is_local(path: str) -> bool:
    return "://" not in path


@contextlib.contextmanager
def staging(path: str) -> Iterator[str]:
    """A local path to write to in place of `path`, in a folder that is removed afterwards.

    For a local `path` it is on the same file system. Failures are raised as OSError.
    """
    parent = os.path.dirname(os.path.realpath(path)) if is_local(path) else None
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".weightbook-", dir=parent) as folder:
            yield os.path.join(folder, "new")
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "message", error)
        raise OSError(
            f"Could not write {path}: {cause}. What was there is unchanged; check the folder's "
            "permissions and free space."
        ) from error


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A local path to write a file to, which takes the place of `path` if all goes well."""
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    with staging(path) as staged:
        with open(staged, "wb"):
            mode = os.stat(path if os.path.exists(path) else staged).st_mode
        yield staged
        os.chmod(staged, mode)  # A library may have made the file again, for its owner alone.
        move_file(staged, path)


def write_bytes(path: str, data: bytes | bytearray) -> None:
    with replacing(path) as staged, open(staged, "wb") as file:
        file.write(data)


def move_file(staged: str, path: str) -> None:
    if is_local(path):
        _sync(staged)
        os.replace(staged, os.path.realpath(path))
    else:
        temporary = _beside(path)
        gfile.makedirs(os.path.dirname(path))
        gfile.copy(staged, temporary)
        gfile.rename(temporary, path, overwrite=True)


def move_folder(staged: str, path: str) -> None:
    """Puts a folder in the place of `path`: in one step on Linux, and elsewhere in two."""
    files = [os.path.join(root, name) for root, _, names in os.walk(staged) for name in names]
    if not is_local(path):
        # Object stores cannot swap folders. The files at the top go last, as they mark it whole.
        for file in sorted(files, key=lambda file: -file.count(os.sep)):
            move_file(file, gfile.join(path, os.path.relpath(file, staged)))
        return
    for file in files:
        _sync(file)
    path = os.path.realpath(path)
    if not os.path.exists(path):
        os.rename(staged, path)
    elif not _exchange(staged, path):
        previous = _beside(path)
        os.rename(path, previous)
        os.rename(staged, path)
        gfile.rmtree(previous)


@contextlib.contextmanager
def readable(path: str) -> Iterator[str]:
    """`path`, or a local copy of it."""
    if not gfile.exists(path):
        raise FileNotFoundError(f"{path} does not exist.")
    if gfile.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if is_local(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = os.path.join(folder, "copy")
        try:
            gfile.copy(path, copy)
        except tf.errors.OpError as error:
            raise OSError(f"Could not read {path}: {error.message}") from error
        yield copy


def data_files(prefix: str) -> list[str]:
    """Those of a TensorFlow checkpoint."""
    folder, name = os.path.split(prefix)
    names = gfile.listdir(folder or ".") if gfile.isdir(folder or ".") else []
    pattern = re.compile(re.escape(name) + r"(\.data-\d{5}-of-\d{5})")
    return [prefix + found[1] for found in map(pattern.fullmatch, names) if found]


def _beside(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}.tmp"


def _sync(path: str) -> None:
    """Makes sure that a power cut cannot leave the new name on an empty file."""
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(first: str, second: str) -> bool:
    """Swaps two paths in one step, if the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    arguments = at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange
    return rename is not None and rename(*arguments) == 0
