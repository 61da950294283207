"""Settings that hold inside a `with` block, for the current thread only."""

import contextlib
import contextvars
from collections.abc import Iterator


class Flag:
    """`with flag():` sets it for a block, and `@flag()` for each call of a function."""

    def __init__(self, name: str) -> None:
        self._variable = contextvars.ContextVar(name, default=False)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        token = self._variable.set(True)
        try:
            yield
        finally:
            self._variable.reset(token)

    def is_set(self) -> bool:
        return self._variable.get()


# Keeps Triton kernels out of the graphs that are traced, which are to run on other machines.
portable = Flag("portable")
# Runs the kernels op by op, for work that is done once and would not repay any compilation.
uncompiled = Flag("uncompiled")
