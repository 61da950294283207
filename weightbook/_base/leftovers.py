"""Sees to it that SIGTERM and SIGHUP leave none of our temporary folders behind.

By default these end Python at once, and no `finally` runs. So while a folder exists, a handler
removes it and then lets the signal take its course. It raises no exception, since a library could
catch that and go on. Outside these blocks there is no handler: Python would run one only after a
long op had returned.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Its input closes when we end. A child that is dying at that moment may write one more file.
_SWEEP = """
import shutil, sys, time
sys.stdin.read()
for pause in 0, 0.2:
    time.sleep(pause)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""
_SECONDS_TO_DIE = 5

# Each has the id of the process that made it, since a fork inherits these and the handler.
_folders: dict[str, int] = {}
_children: "weakref.WeakKeyDictionary[subprocess.Popen[bytes], int]" = weakref.WeakKeyDictionary()
# For each `uninterrupted` block that is running, the signals that wait for its end.
_waiting: dict[object, list[int]] = {}


@contextlib.contextmanager
def temporary_folder(parent: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """A new hidden folder, in `parent` or among the system's temporary files."""
    # It is listed before it is made, so that no signal can come in between.
    name = f".weightbook-{uuid.uuid4().hex[:12]}"
    folder = os.path.abspath(os.path.join(parent or tempfile.gettempdir(), name))
    with _handling() as is_handled, contextlib.nullcontext() if is_handled else _swept(folder):
        _folders[folder] = os.getpid()
        try:
            os.mkdir(folder, 0o700)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            del _folders[folder]


def add_child(process: "subprocess.Popen[bytes]") -> None:
    """Has the process killed before the folders are removed, as it may be writing to one."""
    _children[process] = os.getpid()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For a few steps that must all happen. Our handler waits until they have."""
    key = object()
    signals = _waiting[key] = []
    try:
        yield
    finally:
        del _waiting[key]
        for number in signals:
            os.kill(os.getpid(), number)


@contextlib.contextmanager
def _handling() -> Iterator[bool]:
    """Handles the signals that nobody else does, and says whether that leaves any."""
    if threading.current_thread() is not threading.main_thread():
        yield False  # Python lets no other thread set a handler.
        return
    # Unlike `signal.getsignal`, this also sees a handler that native code has set.
    native = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    free = [number for number in _SIGNALS if not native(number)]
    try:
        for number in free:
            signal.signal(number, _end)
        yield all(signal.getsignal(number) in (_end, signal.SIG_IGN) for number in _SIGNALS)
    finally:
        for number in free:
            if signal.getsignal(number) is _end:
                signal.signal(number, signal.SIG_DFL)


def _end(number: int, frame: object) -> None:
    if blocks := list(_waiting.values()):
        blocks[0].append(number)
        return
    for process, owner in list(_children.items()):
        if owner == os.getpid():
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)
    for folder, owner in list(_folders.items()):
        if owner == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process is immune to its own signals.


@contextlib.contextmanager
def _swept(folder: str) -> Iterator[None]:
    """Where the handler cannot be ours, a small process removes the folder after we have ended."""
    command = [sys.executable, "-I", "-S", "-c", _SWEEP, folder]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A write must also work where no process can start.
            # In a session of its own, a signal to our whole group does not reach it.
            sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
            stack.callback(stack.enter_context(sweeper).kill)
        yield
