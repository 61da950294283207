"""TensorFlow's converter, from a `Source` to a file."""

import contextlib
import os
import re
from typing import Any

from weightbook import _isolated
from weightbook._isolated import Arrays
from weightbook.export._runtime.source import Source, check_size

# So much of a message that we do not understand is passed on.
_MAX_CHARACTERS = 300


class Converter(_isolated.Child):
    """Converts one model in several ways. Its scratch files go into `folder`.

    Attributes:
        source: What is converted. Its batch size is 1 if no open one converts.
    """

    def __init__(self, source: Source, folder: str) -> None:
        sizes = (4 * content.size for content in map(_values_or_indices, source.contents.values()))
        check_size(source.model, sum(sizes), "as the floats that LiteRT's converter reads")
        for name in source.specs:
            if not re.fullmatch(r"[A-Za-z0-9.][\w./>-]*", name, re.ASCII):  # TensorFlow's rule.
                raise ValueError(
                    f"LiteRT cannot have an input named {name!r}. In input_signature, give it a "
                    "name of letters, digits and underscores."
                )
        super().__init__(_isolated.LiteRTConverter)
        self.source, self._saved = source, os.path.join(folder, "saved")

    def __enter__(self) -> "Converter":
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self.start()  # The child imports TensorFlow while the model is being saved.
            self.load(self.source)
            on_error.pop_all()
        return self

    def load(self, source: Source) -> None:
        """Goes on with this source in place of the earlier one."""
        self.source = source
        source.save(self._saved)

    def to_float(self, path: str, may_fix_batch: bool) -> None:
        """Raises ValueError if the model does not convert."""
        try:
            self.call("to_float", self._saved, path)
        except _isolated.ChildError as error:
            # A recurrent layer converts only with a fixed batch size.
            single = self.source.with_batch_of_one()
            if not may_fix_batch or single.signature == self.source.signature:
                raise ValueError(f"{self.source.model.name} {_explained(error)}") from None
            self.load(single)
            self.to_float(path, may_fix_batch=False)

    def to_int8(
        self, path: str, examples: list[Arrays], int8_io: bool, float_nodes: list[str]
    ) -> str | None:
        """Returns why that failed, if it did."""
        try:
            self.call("to_int8", self._saved, path, examples, int8_io, float_nodes)
        except _isolated.ChildError as error:
            return f"cannot be made by the converter: {_first_cause(error)}"
        return None


def _values_or_indices(content: Any) -> Any:
    return getattr(content, "indices", content)


def _explained(error: _isolated.ChildError) -> str:
    """The rest of a sentence that starts with the model's name."""
    # Each such line starts with the nested names of the op, which have its layer's in them.
    lines = re.findall(r"(.*)'tf\.(\w+)' op is neither a custom op nor a flex op", str(error))
    missing = {op: re.findall(r'"([^"@]+)@', place)[:1] for place, op in reversed(lines)}
    if missing:
        named = (f"{op} (in {places[0]})" if places else op for op, places in missing.items())
        return (
            f"cannot be converted, as LiteRT has no built-in {' or '.join(sorted(named))}. Use "
            "other ops there, or export with save_onnx or save_saved_model."
        )
    return (
        f"cannot be converted to LiteRT's built-in ops: {_first_cause(error)}. An input_signature "
        "with fixed sizes may help."
    )


def _first_cause(error: _isolated.ChildError) -> str:
    causes = re.findall(r"error: (?:loc\(.*\): )?(.*)", str(error)) or [str(error)]
    return " ".join(causes[0].split())[:_MAX_CHARACTERS].rstrip(".")
