"""The runtimes that we write files for, by the names that `compress` takes."""

from typing import Any

from weightbook.export._litert.target import LiteRT, Micro
from weightbook.export._onnx.target import Onnx
from weightbook.export._runtime.target import Target

LITERT, ONNX, MICRO = LiteRT(), Onnx(), Micro()
_BY_NAME: dict[str, Target] = {target.name: target for target in (LITERT, ONNX, MICRO)}


def target_named(runtime: Any) -> Target | None:
    """None, which stands for the packed file, gives None."""
    if runtime is not None and not (isinstance(runtime, str) and runtime in _BY_NAME):
        raise ValueError(f"runtime must be one of {', '.join(_BY_NAME)}; got {runtime!r}.")
    return None if runtime is None else _BY_NAME[runtime]


def target_of_file(path: str) -> Target | None:
    """That of a local file, if it is for a runtime. It checks that the runtime is installed."""
    target = next((each for each in _BY_NAME.values() if each.owns(path)), None)
    if target:
        target.check_installed()
    return target
