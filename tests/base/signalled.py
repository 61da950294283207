"""Begins to replace a file, with a busy child, and waits for leftovers_test.py's signal.

Usage: signalled.py FILE MODE
"""

import ctypes
import faulthandler
import os
import pathlib
import signal
import sys
import threading

import _weightbook_main

_weightbook_main.DEFER_IMPORTS = True


class Busy:
    def work(self, staged):
        pathlib.Path(staged).write_text("new")
        pathlib.Path(f"{staged}.pid").write_text(f"{os.getpid()}\n")
        ctypes.PyDLL(None).sleep(600)  # As a converter does, this holds the GIL.


def write(path):
    from tests.base import signalled
    from weightbook._base import files, leftovers
    from weightbook._isolated import Child

    with (
        leftovers.temporary_folder(),
        files.replacing(path) as staged,
        Child(signalled.Busy) as child,
    ):
        child.call("work", staged)


def exit_at_once(number, frame):
    os._exit(7)


if __name__ == "__main__":
    path, mode = sys.argv[1:]
    signal.signal(signal.SIGHUP, signal.SIG_IGN if mode == "nohup" else signal.SIG_DFL)
    if mode == "own_handler":
        signal.signal(signal.SIGTERM, exit_at_once)
    elif mode == "native_handler":
        faulthandler.register(signal.SIGTERM)
    if mode == "thread":
        thread = threading.Thread(target=write, args=[path])
        thread.start()
        thread.join()
    else:
        write(path)
