"""Reads and writes files. A write either happens whole, or leaves what was there.

A path may also be an address that `tf.io.gfile` knows, such as gs://bucket/file. Only then is
TensorFlow imported, so local files can be used where it is not installed.
"""

import contextlib
import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Set
from typing import Any

from weightbook._base import leftovers

Path = str | os.PathLike[str]


def as_path(path: Any, argument: str = "path") -> str:
    """Checks a user's argument, and returns it as a string."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{argument} must be a path; got {path!r}.")
    return os.fspath(path)


def is_local(path: str) -> bool:
    return "://" not in path


def exists(path: str) -> bool:
    if is_local(path):
        return os.path.exists(path)
    gfile = _gfile()
    try:
        return gfile.exists(path)
    except _file_errors() as error:
        raise OSError(f"Cannot reach {path}: {_cause(error)}. Give a local path.") from error


def is_folder(path: str) -> bool:
    return os.path.isdir(path) if is_local(path) else _gfile().isdir(path)


def list_folder(path: str) -> list[str]:
    """The names in a folder."""
    names = os.listdir(path) if is_local(path) else _gfile().listdir(path)
    return [name.rstrip("/") for name in names]  # An object store marks its folders so.


def size_of(path: str) -> int:
    """The bytes in a file, or in all the files of a folder."""
    if is_folder(path):
        return sum(size_of(os.path.join(path, name)) for name in list_folder(path))
    if not exists(path):
        return 0
    return os.path.getsize(path) if is_local(path) else _gfile().stat(path).length


def check_writable(path: str, is_folder: bool = False) -> None:
    """Raises OSError if a file, or a folder, could not be written there. It leaves nothing behind.

    An address such as gs://bucket/file is not tried.
    """
    if not is_local(path):
        return
    if not is_folder and (os.path.isdir(path) or not os.path.basename(path)):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if is_folder and os.path.isfile(path):
        raise NotADirectoryError(f"{path} is a file. Give the name of a folder.")
    target = os.path.realpath(path)
    existing = os.path.dirname(target)
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing):
        raise NotADirectoryError(f"Cannot write {path}: {existing} is a file. Give another path.")
    try:
        # Only trying tells all that a file system refuses. The new names are made in a folder of
        # our own, so that removing them cannot disturb anyone who writes beside us.
        with leftovers.temporary_folder(existing) as folder:
            os.makedirs(os.path.join(folder, os.path.relpath(target, existing)))
    except OSError as error:
        raise OSError(f"Cannot write {path}: {_cause(error)}. Give another path.") from error


@contextlib.contextmanager
def staging(path: str, suffix: str = "") -> Iterator[str]:
    """A local path to write to in place of `path`, in a folder that is removed afterwards.

    For a local `path` it is on the same file system, so that it can be renamed into place. Its
    name ends in `suffix`, for a library that insists on one. Failures are raised as OSError.
    """
    parent = os.path.dirname(os.path.realpath(path)) if is_local(path) else None
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
        with leftovers.temporary_folder(parent) as folder:
            yield os.path.join(folder, f"new{suffix}")
    except _file_errors() as error:
        raise OSError(
            f"Could not write {path}: {_cause(error)}. What was there is unchanged; check the "
            "folder's permissions and free space."
        ) from error


@contextlib.contextmanager
def replacing(path: str, suffix: str = "") -> Iterator[str]:
    """A local path to write a file to, which takes the place of `path` if all goes well."""
    _check_not_folder(path)
    with staging(path, suffix) as staged:
        with open(staged, "wb"):
            mode = os.stat(path if os.path.exists(path) else staged).st_mode
        yield staged
        os.chmod(staged, mode)  # A library may have made the file again, for its owner alone.
        move_file(staged, path)


@contextlib.contextmanager
def replacing_folder(path: str, own: Set[str], what: str) -> Iterator[str]:
    """The same for a folder. One that is there may hold only the names in `own`, as `what` does."""
    if exists(path):
        names = list_folder(path) if is_folder(path) else [path]
        if others := sorted(set(names) - own):
            raise FileExistsError(
                f"{path} is not just {what}, and replacing it would lose {others[0]}. Give a new "
                "folder."
            )
    with staging(path) as staged:
        yield staged
        move_folder(staged, path)


def write_bytes(path: str, data: bytes | bytearray) -> None:
    with replacing(path) as staged, open(staged, "wb") as file:
        file.write(data)


def move_file(staged: str, path: str) -> None:
    """Puts a local file in the place of `path`, in one step."""
    if is_local(path):
        _sync(staged)
        os.replace(staged, os.path.realpath(path))
    else:
        gfile, temporary = _gfile(), _beside(path)
        gfile.makedirs(os.path.dirname(path))
        with leftovers.uninterrupted():
            gfile.copy(staged, temporary)
            gfile.rename(temporary, path, overwrite=True)


def move_folder(staged: str, path: str) -> None:
    """Puts a local folder in the place of `path`: in one step on Linux, and elsewhere in two."""
    files = [os.path.join(root, name) for root, _, names in os.walk(staged) for name in names]
    if not is_local(path):
        # Object stores cannot swap folders. The files at the top go last, since a reader takes
        # them as the sign that the folder is complete.
        for file in sorted(files, key=lambda file: -file.count(os.sep)):
            move_file(file, _gfile().join(path, os.path.relpath(file, staged)))
        return
    for file in files:
        _sync(file)
    path = os.path.realpath(path)
    if not os.path.exists(path):
        os.rename(staged, path)
    elif not _exchange(staged, path):
        previous = _beside(path)
        with leftovers.uninterrupted():
            os.rename(path, previous)
            os.rename(staged, path)
            shutil.rmtree(previous)


@contextlib.contextmanager
def readable(path: str) -> Iterator[str]:
    """`path` if it is local, and otherwise a local copy of it."""
    if not exists(path):
        raise FileNotFoundError(f"{path} does not exist.")
    _check_not_folder(path)
    if is_local(path):
        yield path
        return
    with leftovers.temporary_folder() as folder:
        copy = os.path.join(folder, f"copy{os.path.splitext(path)[1]}")  # Keras goes by suffixes.
        try:
            _gfile().copy(path, copy)
        except _file_errors() as error:
            raise OSError(f"Could not read {path}: {_cause(error)}") from error
        yield copy


def try_to_lock(descriptor: int) -> bool:
    """Whether we got an open file's lock. Closing the file releases it, and so does a kill."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def data_files(prefix: str) -> list[str]:
    """The data files of the TensorFlow checkpoint with this prefix."""
    folder, name = os.path.split(prefix)
    names = list_folder(folder or ".") if is_folder(folder or ".") else []
    pattern = re.compile(re.escape(name) + r"(\.data-\d{5}-of-\d{5})")
    return [prefix + found[1] for found in map(pattern.fullmatch, names) if found]


def _gfile() -> Any:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise ImportError(
            "An address such as gs://bucket/file needs TensorFlow. Install it, or use a local copy."
        ) from error
    return tf.io.gfile


def _file_errors() -> tuple[type[Exception], ...]:
    """TensorFlow has a class of its own for these, but cannot raise it unless it is loaded."""
    tf = sys.modules.get("tensorflow")
    return (OSError, tf.errors.OpError) if tf else (OSError,)


def _cause(error: Exception) -> object:
    return getattr(error, "strerror", None) or getattr(error, "message", error)


def _check_not_folder(path: str) -> None:
    if is_folder(path):
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")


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
    at_cwd, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.
    arguments = at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange
    return rename is not None and rename(*arguments) == 0
