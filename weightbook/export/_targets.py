"""The runtimes that we write files for, by the names that `compress` takes."""

import os
from typing import Any

from weightbook._base import arguments
from weightbook.export._litert.target import LiteRT, Micro
from weightbook.export._onnx.target import Onnx
from weightbook.export._runtime.target import Target

LITERT, ONNX, MICRO = LiteRT(), Onnx(), Micro()
_BY_NAME: dict[str, Target] = {target.name: target for target in (LITERT, ONNX, MICRO)}


def target_named(runtime: Any) -> Target | None:
    """None, which stands for the packed file, gives None."""
    if runtime is None:
        return None
    arguments.one_of("runtime", runtime, list(_BY_NAME))
    return _BY_NAME[runtime]


def target_of_file(path: str) -> Target | None:
    """That of a local file, if it is for a runtime. It checks that the runtime is installed."""
    for target in _BY_NAME.values():
        if os.path.isfile(path) and target.owns(path):
            target.check_installed()
            return target
    return None
