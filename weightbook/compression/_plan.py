"""The bits and granularity of each weight, as something to print, edit and keep."""

import dataclasses
import json
import numbers
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import keras

from weightbook._base import arguments, files, terminal
from weightbook.clustering._wrapper import compression_record
from weightbook.compression import _objective
from weightbook.export._targets import target_named

# Version 2 added the runtime, and 3 "coded".
FORMAT_VERSION = 3
GRANULARITIES = "tensor", "group", "channel", "mixed", "block", "coded"
MAX_BITS = 8  # `compress` keeps its indices in bytes.
MIN_CODED_BITS = 0.25


@dataclasses.dataclass(frozen=True)
class Choice:
    """How to store a weight.

    >>> choice = wb.compression.Choice(2, "channel")
    >>> small = wb.compress(model, bits=4, overrides={"logits": choice})
    >>> wb.clustering.codebooks(small)["logits/kernel"].centroids.shape
    (4, 4)

    Attributes:
        bits: The width of an index, from 1 to 8. With `"mixed"` it is their mean, and may be a
            fraction. With `"coded"` it is the mean in the packed file, from 0.25 up.
        granularity: One codebook for the `"tensor"`, for each `"group"` of similar channels, or
            for each `"channel"`; or `"mixed"` groups, which get more bits the more they matter.
            On a runtime's grid, a scale for each `"channel"`, or for each `"block"` of 32 values.
            `"coded"` is a grid with a scale for each channel and column, whose integers are
            entropy-coded. None leaves it to `compress`.
    """

    bits: float
    granularity: str | None = None

    def __post_init__(self) -> None:
        bits, granularity = self.bits, self.granularity
        if granularity is not None:
            arguments.one_of("granularity", granularity, GRANULARITIES)
        is_number = isinstance(bits, numbers.Real) and not isinstance(bits, bool)
        least = MIN_CODED_BITS if granularity == "coded" else 1
        if not is_number or not least <= bits <= MAX_BITS:
            raise ValueError(f"bits must be a number from {least} to {MAX_BITS}; got {bits!r}.")
        if bits % 1 and granularity not in (None, "mixed", "coded"):
            raise ValueError(f"bits={bits} needs the granularity 'mixed', or a whole number.")
        object.__setattr__(self, "bits", float(bits) if bits % 1 else int(bits))


def parse_choice(value: Any) -> Choice | None:
    """Accepts None, a `Choice`, or a dict of its fields."""
    if value is None or isinstance(value, Choice):
        return value
    if isinstance(value, Mapping):
        arguments.reject_unknown(value, ["bits", "granularity"])
    if not isinstance(value, Mapping) or "bits" not in value:
        raise ValueError(f'give the bits, as in {{"bits": 4}}, or None; got {value!r}.')
    return Choice(**value)


class Plan(MutableMapping[str, Choice | None]):
    """A `Choice` for each weight's key, or None for one that stays as it is.

    >>> plan = wb.compression.Plan({"hidden/kernel": {"bits": 3, "granularity": "tensor"}})
    >>> plan["logits/kernel"] = None
    >>> plan.save("plan.json")
    >>> wb.compression.Plan.load("plan.json")
    weight          bits  granularity  sensitivity
    hidden/kernel      3  tensor
    logits/kernel  float

    Attributes:
        outputs: What the model's outputs were taken to be, as in `compress`.
        runtime: The runtime that the choices are for, as in `compress`.
        sensitivities: In a plan from `plan_of`, the error estimated for each weight alone at 4
            bits. They are printed, and not saved.
    """

    def __init__(
        self,
        choices: Mapping[str, Any] | None = None,
        outputs: str = "auto",
        runtime: str | None = None,
    ) -> None:
        _objective.check_kind(outputs)
        target_named(runtime)
        self.outputs, self.runtime = outputs, runtime
        self._choices: dict[str, Choice | None] = {}
        self.sensitivities: dict[str, Any] = {}
        self.update(choices or {})

    def __getitem__(self, key: str) -> Choice | None:
        return self._choices[key]

    def __setitem__(self, key: str, value: Any) -> None:
        try:
            self._choices[key] = parse_choice(value)
        except ValueError as error:
            raise ValueError(f"In the plan for {key}: {error}") from None

    def __delitem__(self, key: str) -> None:
        del self._choices[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)

    def __repr__(self) -> str:
        rows = []
        for key, choice in self.items():
            bits, granularity = (choice.bits, choice.granularity or "") if choice else ("float", "")
            sensitivity = self.sensitivities.get(key)
            shown = f"{sensitivity:.3g}" if isinstance(sensitivity, float) else ""
            rows.append((key, bits, granularity, shown))
        header = "weight", "bits", "granularity", "sensitivity"
        return terminal.format_table(rows, header, right=(1, 3))

    def save(self, path: files.Path) -> None:
        """Writes JSON with a line for each weight, so that it is easy to edit."""
        lines = ",\n".join(
            f"    {json.dumps(key)}: {json.dumps(choice and dataclasses.asdict(choice))}"
            for key, choice in self.items()
        )
        head = f'  "version": {FORMAT_VERSION},\n  "outputs": {json.dumps(self.outputs)},'
        if self.runtime:
            head += f'\n  "runtime": {json.dumps(self.runtime)},'
        text = f'{{\n{head}\n  "weights": {{\n{lines}\n  }}\n}}\n'
        files.write_bytes(files.as_path(path), text.encode())

    @classmethod
    def load(cls, path: files.Path) -> "Plan":
        """Reads a file that `save` wrote, or that was edited by hand."""
        path = files.as_path(path)
        with files.readable(path) as local, open(local, "rb") as file:
            data = file.read()
        try:
            fields = json.loads(data, object_pairs_hook=_without_repeats)
            if not isinstance(fields, dict) or not isinstance(fields.get("weights"), dict):
                raise ValueError('it has no "weights". Write one with Plan.save or --save-plan.')
            if type(version := fields.get("version")) is not int or version < 1:
                raise ValueError(f'it needs "version": {FORMAT_VERSION}.')
            if version > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}. Upgrade weightbook.")
            arguments.reject_unknown(fields, ["version", "outputs", "runtime", "weights"])
            return cls(fields["weights"], fields.get("outputs", "auto"), fields.get("runtime"))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} cannot be read as a plan: {error}") from None


def plan_of(model: keras.Model) -> Plan:
    """The plan that `compress` followed for this model, which keeps it when it is saved.

    >>> small = wb.compress(model, bits=3, overrides={"logits": {"bits": 6}})
    >>> {key: choice.bits for key, choice in wb.compression.plan_of(small).items()}
    {'hidden/kernel': 3, 'logits/kernel': 6}
    """
    if (record := compression_record(model)) is None:
        raise ValueError(
            "model has no plan. Give what compress returned, or load its packed file with "
            "clustered=True."
        )
    try:
        entries = record["weights"]
        choices = {key: entry["plan"] and Choice(*entry["plan"]) for key, entry in entries.items()}
        summary = record["summary"]
        plan = Plan(choices, summary["outputs"] or "auto", summary.get("runtime"))
        plan.sensitivities = {key: entry.get("sensitivity") for key, entry in entries.items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The plan in the model's file is damaged ({error!r}).") from error
    return plan


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two equal keys, and so silently undo an edit of the first."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name} is there twice. Remove one.")
        fields[name] = value
    return fields
