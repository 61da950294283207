"""Tables and progress on a terminal.

Much of what we print, such as a layer's name, comes from a user's file. It is always shown as it
is: it is never read as rich's markup, and it cannot send commands to the terminal.
"""

import contextlib
import io
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeVar

import rich.console
import rich.progress
import rich.table
import rich.text

_Item = TypeVar("_Item")
# Whether to show progress. None shows it once a job proves slow, if a person is watching.
Show = bool | None

# Wider than any table, so that rich never wraps or cuts a cell.
_UNLIMITED_WIDTH = 2**30
# Often enough to show that a job is alive, and seldom enough to keep a log short.
_SECONDS_BETWEEN_LINES = 5
_SECONDS_BEFORE_ESTIMATE = 3
_LONGEST_SILENCE = 8
# Set whenever progress is shown.
_shown = threading.Event()


def readable_size(size: float) -> str:
    """A number of bytes, such as "1.5 MB". The units count in thousands."""
    for unit, factor in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"


def readable_time(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 100 else f"{math.ceil(seconds)} s"


def printable(text: str) -> str:
    """Spells out control characters, such as a newline or the start of an escape code."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_table(
    rows: Iterable[Sequence[object]],
    header: Sequence[str] | None = None,
    *,
    right: Container[int] = (),
    indent: int = 0,
) -> str:
    """Lines up rows in columns, as plain text with no newline at the end.

    >>> print(format_table([("hidden", 128), ("out", 64)], ("layer", "weights"), right=[1]))
    layer   weights
    hidden      128
    out          64

    Args:
        rows: The cells of each row. A cell is shown with `str`, and a row may be short.
        header: The titles of the columns.
        right: The positions of the columns to align right, as numbers usually are.
        indent: Spaces before each line.
    """
    lines = [*([header] if header else []), *rows]
    table = rich.table.Table.grid(padding=(0, 2))
    for position in range(max(map(len, lines), default=0)):
        table.add_column(justify="right" if position in right else "left", no_wrap=True)
    for line in lines:
        table.add_row(*(rich.text.Text(printable(str(cell))) for cell in line))
    text = io.StringIO()
    console = rich.console.Console(
        file=text,
        width=_UNLIMITED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
    )
    console.print(table)
    return "\n".join((" " * indent + line).rstrip() for line in text.getvalue().splitlines())


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Shows how far a job has come: a bar on a terminal, and plain lines in a log or a notebook.

    It gives a function `update(step, detail)`, where steps count from 1 to `total`.

    >>> with progress("Epoch", 2) as update:
    ...     update(1, "loss 0.9")
    ...     update(2, "loss 0.4")
    Epoch 1/2: loss 0.9
    Epoch 2/2: loss 0.4
    """
    console = rich.console.Console(force_jupyter=False)
    description = printable(description)
    # FORCE_COLOR makes rich take a file for a terminal.
    if not (console.is_interactive and sys.stdout.isatty()):
        yield _line_printer(description, total)
        return
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.MofNCompleteColumn(),
        rich.progress.BarColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        redirect_stderr=False,  # Otherwise warnings and logs would come out on stdout.
    )
    task = bar.add_task(description, total=total, detail="")
    with bar:
        yield lambda step, detail: bar.update(task, completed=step, detail=printable(detail))


def track(
    description: str,
    items: Sequence[_Item],
    detail: Callable[[_Item], str] | None = None,
    *,
    show: Show = True,
    work: Sequence[float] | None = None,
) -> Iterator[_Item]:
    """Gives the items in turn, and shows the `progress` through them, with the time left.

    >>> for key in track("Clustering", ["hidden/kernel", "out/kernel"], detail=str):
    ...     pass
    Clustering 1/2: hidden/kernel
    Clustering 2/2: out/kernel

    `work` says how long each item takes, in any unit, if they differ.
    """
    if not items or not (show or (show is None and _has_audience())):
        yield from items
        return
    done = list(itertools.accumulate(work or [1] * len(items), initial=0))
    times, update = [], None
    with contextlib.ExitStack() as stack:
        for step, item in enumerate(items, 1):
            times.append(time.monotonic())
            is_slow = times[-1] - times[0] > _SECONDS_BEFORE_ESTIMATE
            if update is None and (show or is_slow):
                update = stack.enter_context(progress(description, len(items)))
            parts = [detail(item)] if detail else []
            # The first item may include one-off work, such as tracing a graph.
            if is_slow and done[step - 1] > done[1]:
                pace = (times[-1] - times[1]) / (done[step - 1] - done[1])
                parts.append(f"about {readable_time(pace * (done[-1] - done[step - 1]))} left")
            if update is not None:
                _shown.set()
                update(step, ", ".join(parts))
            yield item


def announcer(show: Show, is_slow: bool = False) -> Callable[[str], None]:
    """Gives a function that prints which step a job has come to, for one whose steps vary.

    >>> announcer(show=True)("Converting")
    Converting
    """
    start = time.monotonic()

    def announce(step: str) -> None:
        has_proved_slow = is_slow or time.monotonic() - start > _SECONDS_BEFORE_ESTIMATE
        if show or (show is None and has_proved_slow and _has_audience()):
            _shown.set()
            print(printable(step), flush=True)

    return announce


@contextlib.contextmanager
def signs_of_life() -> Iterator[None]:
    """Prints the time so far during a long step that shows no progress, such as tracing."""
    start, ended = time.monotonic(), threading.Event()

    def watch() -> None:
        last = start
        while not ended.wait(_LONGEST_SILENCE / 10):
            now = time.monotonic()
            if _shown.is_set():
                _shown.clear()
                last = now
            elif now - last > _LONGEST_SILENCE:
                last = now
                with contextlib.suppress(OSError):  # The job's own next print will raise it.
                    print(f"Still working, after {readable_time(now - start)}", flush=True)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _has_audience() -> bool:
    """Whether a person is likely to be watching: the output is a terminal or a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stdout and sys.stdout.isatty())


def _line_printer(description: str, total: int) -> Callable[[int, str], None]:
    """Prints the first step, the last one, and one every few seconds between them."""
    printed_at = -math.inf

    def update(step: int, detail: str) -> None:
        nonlocal printed_at
        if step == total or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            line = f"{description} {step}/{total}"
            print(f"{line}: {printable(detail)}" if detail else line, flush=True)
            printed_at = time.monotonic()

    return update
