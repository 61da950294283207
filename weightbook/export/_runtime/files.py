"""An exported file, open in its own runtime in a child process."""

import functools
import re
from collections.abc import Collection, Sequence

import keras

from weightbook import _isolated, _model
from weightbook._isolated import Arrays


class RunningFile(_isolated.Child):
    """Takes inputs by the model's names for them. Its methods raise `ChildError`."""

    def __init__(
        self, runner: type[_isolated.Runner], path: str, endpoint: str | None = None
    ) -> None:
        super().__init__(runner, path, endpoint)
        self.runner, self.path = runner, path

    def run(self, batch: Arrays) -> Arrays:
        return self.call("run", self._renamed(batch))

    def measure(self, batch: Arrays) -> tuple[float, int | None]:
        """The latency and memory for one input. Call it before `run`, which may use more memory."""
        first = {name: x[:1] if x.ndim else x for name, x in self._renamed(batch).items()}
        seconds, memory = self.call("measure", first)
        return seconds, self.arena_bytes() or memory

    def profiles(self, batch: Arrays) -> list[list[float]]:
        return self.call("profiles", self._renamed(batch))

    def extremes(self, batches: list[Arrays]) -> dict[str, tuple[float, float]]:
        return self.call("extremes", list(map(self._renamed, batches)))

    def arena_bytes(self) -> int | None:
        """The memory that LiteRT Micro needs, or None in another runtime."""
        self.call("print_arena")
        found = re.search(r"Arena allocation total (\d+) bytes", self.log)
        return int(found[1]) if found else None

    def takes(self, names: Sequence[str]) -> bool:
        return _pair_names(names, list(self._input_shapes)) is not None

    def shapes_of(self, batch: Arrays) -> list[list[int | None]]:
        """Those that the file has for these inputs."""
        return [self._input_shapes[name] for name in self._renamed(batch)]

    @functools.cached_property
    def _input_shapes(self) -> dict[str, list[int | None]]:
        return self.call("input_shapes")

    def _renamed(self, batch: Arrays) -> Arrays:
        if (theirs := _pair_names(list(batch), list(self._input_shapes))) is None:
            raise ValueError(
                f"{self.path} is for another model: its inputs are {list(self._input_shapes)}, and "
                f"the model's are {list(batch)}."
            )
        return dict(zip(theirs, batch.values(), strict=True))


def layer_names(model: keras.Layer, outputs: Sequence[str]) -> list[str]:
    """Where outputs are only numbered, a functional model has its last layers' names for them."""
    names = getattr(_model.unwrapped(model), "output_names", None) or []
    are_numbered = list(outputs) == [f"output_{i}" for i in range(len(set(names)))]
    return list(names if are_numbered else outputs)


def pair_outputs(
    model: keras.Layer, ours: Collection[str], theirs: Collection[str]
) -> dict[str, str]:
    """The file's name for each of the model's outputs."""
    for names in list(ours), layer_names(model, list(ours)):
        if paired := _pair_names(names, list(theirs)):
            return dict(zip(ours, paired, strict=True))
    raise ValueError(
        f"The file is for another model: its outputs are {list(theirs)}, and those of "
        f"{model.name} are {list(ours)}."
    )


def _pair_names(ours: Sequence[str], theirs: Sequence[str]) -> list[str] | None:
    """For each of our names the file's, or None if they do not correspond."""
    if len(ours) != len(theirs):
        return None
    if len(ours) == 1 or set(ours) == set(theirs):
        return list(theirs if len(ours) == 1 else ours)
    # TensorFlow rewrites a name that would be no identifier in Python.
    by_letters = {_letters(name): name for name in theirs}
    paired = [by_letters.get(_letters(name), "") for name in ours]
    return paired if set(paired) == set(theirs) else None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
