"""An object that lives in a child process, and whose methods the parent can call."""

import concurrent.futures
import contextlib
import ctypes
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any

import numpy as np

from weightbook._base import leftovers

# The child finds modules where its parent does. It loads TensorFlow only if its object needs that,
# and then without the packages that TensorFlow would spend seconds importing for nothing.
_START = """
import sys
sys.path[:] = sys.argv[2:]
sys.modules.update(jax=None, keras=None, tf_keras=None)
import _weightbook_main
_weightbook_main.DEFER_IMPORTS = True
from weightbook._isolated import child
child.serve(int(sys.argv[1]))
"""
# The files are for a CPU. And the child must neither take the parent's GPU memory, nor its place in
# a cluster of workers.
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "-1", "TF_CONFIG": "{}", "TF_CPP_MIN_LOG_LEVEL": "2"}
# So much of the end of a child's output goes into the message about its crash.
_LOG_CHARACTERS = 300
# From <linux/prctl.h>: sets the signal that a process gets when its parent dies.
_PR_SET_PDEATHSIG = 1


class ChildError(Exception):
    """The method raised an exception, and this has its text.

    Attributes:
        log: What the child printed during the call.
    """

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = log


class Crash(ChildError):
    """The child died. The next call starts another."""


class Child(contextlib.AbstractContextManager):
    """Makes `cls(*arguments)` in a child process, at the first call.

    Arguments and results may be anything that JSON can hold, and NumPy arrays.

    Attributes:
        log: What the child printed during the last call.
    """

    def __init__(self, cls: type, *arguments: Any) -> None:
        self._recipe = cls.__module__, cls.__name__, arguments
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115  (`__exit__` closes it.)
        self.log = ""

    def start(self) -> None:
        """Has the child make its object now, while the caller goes on with other work."""
        self._request(None, ())

    def call(self, method: str, *arguments: Any) -> Any:
        process = self._request(method, arguments)
        assert process.stdout
        reply = _receive(process.stdout)
        self._output.seek(0)
        self.log = self._output.read().decode(errors="replace")
        if reply is None:
            code = process.wait()
            self._stop()
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            last_words = " ".join(self.log.split())[-_LOG_CHARACTERS:]
            raise Crash(f"it crashed ({how}). {last_words}".rstrip(". "), self.log)
        if "error" in reply:
            raise ChildError(reply["error"], self.log)
        return reply["result"]

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._output.close()

    def _request(self, method: str | None, arguments: Any) -> "subprocess.Popen[bytes]":
        self._process = process = self._process or self._spawn()
        assert process.stdin
        self._output.truncate(0)
        with contextlib.suppress(BrokenPipeError):  # If it died, there will be no reply either.
            _send(process.stdin, [self._recipe, method, arguments])
        return process

    def _spawn(self) -> "subprocess.Popen[bytes]":
        paths = map(os.path.abspath, sys.path)
        process = _start_process(
            [sys.executable, "-Wignore", "-c", _START, str(os.getpid()), *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=os.environ | _ENVIRONMENT,
        )
        leftovers.add_child(process)
        return process

    def _stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _start_process(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts it from a thread that outlives it, as Linux takes that thread for its parent."""
    if threading.current_thread() is threading.main_thread():
        return subprocess.Popen(command, **options)
    started: concurrent.futures.Future[subprocess.Popen[bytes]] = concurrent.futures.Future()

    def start_and_wait() -> None:
        try:
            started.set_result(subprocess.Popen(command, **options))
        except Exception as error:
            started.set_exception(error)
        else:
            started.result().wait()

    threading.Thread(target=start_and_wait, daemon=True).start()
    return started.result()


def _end_with(parent: int) -> None:
    """A busy child would otherwise notice only after its work that the parent was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":  # Unlike a thread, this also ends native code that holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    elif os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


def serve(parent: int) -> None:
    """The child's side: answers calls until the parent hangs up."""
    _end_with(parent)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not end up among the replies.
    target = None
    while (request := _receive(sys.stdin.buffer)) is not None:
        (module, name, construction), method, arguments = request
        try:
            target = target or getattr(importlib.import_module(module), name)(*construction)
            reply = {"result": method and getattr(target, method)(*arguments)}
        except Exception as error:  # Each library has its own classes of error.
            reply = {"error": str(error) or type(error).__name__}
        sys.stdout.flush()
        if method:  # After `start`, the first call meets any error again.
            _send(replies, reply)


def _send(stream: IO[bytes], message: Any) -> None:
    """A message is its length, and an .npz file of its arrays and of the rest as JSON."""
    arrays: list[np.ndarray] = []

    def set_aside(array: np.ndarray) -> dict[str, str]:
        arrays.append(array.astype(bytes) if array.dtype == object else array)
        return {"$array": f"arr_{len(arrays) - 1}"}

    text, buffer = json.dumps(message, default=set_aside), io.BytesIO()
    np.savez(buffer, *arrays, text=np.array(text.encode()))
    stream.write(buffer.tell().to_bytes(8, "little"))
    stream.write(buffer.getbuffer())
    stream.flush()


def _receive(stream: IO[bytes]) -> Any:
    """The next message, or None if the other side has gone."""
    size = int.from_bytes(stream.read(8), "little")
    if not size or len(data := stream.read(size)) < size:
        return None
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return json.loads(
            arrays["text"].item(),
            object_hook=lambda item: arrays[item["$array"]] if "$array" in item else item,
        )
