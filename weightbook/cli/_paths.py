"""Makes sure, before any long work, that the outputs can be written and replace no input."""

import os
import pathlib
from collections.abc import Sequence

from weightbook._base import files


def check_outputs(
    outputs: Sequence[str | None],
    model: str,
    inputs: Sequence[str | None],
    force: bool,
    folder: str | None = None,
) -> None:
    """`inputs` are what is read beside the model. Of the outputs, `folder` is no file.

    `force` lets an output replace any other file, but never one of these.
    """
    written = list(filter(None, outputs))
    for i, path in enumerate(written):
        files.check_writable(path, is_folder=path == folder)
        if _overlap(path, model):
            raise ValueError(
                f"{path} would replace the model, {model}, or change its folder. Give another path."
            )
        # A new file does no harm in a folder of images.
        others = [*written[:i], *(filter(None, inputs) if files.exists(path) else ())]
        if other := next((other for other in others if _overlap(path, other)), None):
            raise ValueError(
                f"{path} is given for two things, since it is, holds or lies in {other}. Give each "
                "its own path."
            )
    for path in written:
        if not force and files.exists(path):
            raise FileExistsError(f"{path} exists. Pass --force to replace it.")


def is_same(first: str, second: str) -> bool:
    """Also under another name: a link, a hard link, or another case where that is ignored."""
    first, second = _local(first), _local(second)
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def _overlap(first: str, second: str) -> bool:
    return _is_within(first, second) or _is_within(second, first)


def _is_within(path: str, folder: str) -> bool:
    """By its name, or by where its links lead. A folder is within itself."""
    real = pathlib.Path(os.path.realpath(_local(path)))
    named = pathlib.Path(os.path.abspath(_local(path)))
    return any(is_same(str(each), folder) for each in (real, *real.parents, *named.parents))


def _local(path: str) -> str:
    return path.removeprefix("file://")
