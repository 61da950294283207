"""What child_test.py runs in a child process."""

import ctypes
import os
import sys


class Guest:
    def __init__(self, greeting):
        self.greeting = greeting

    def echo(self, value):
        print("Python's noise")
        os.write(1, b"native noise\n")
        return self.greeting, value

    def describe(self):
        return os.getpid(), [name for name in ("tensorflow", "keras") if sys.modules.get(name)]

    def fail(self):
        raise KeyError("no such thing")

    def crash(self):
        os.write(2, b"last words\n")
        ctypes.string_at(0)
