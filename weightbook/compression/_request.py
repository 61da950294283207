"""The arguments of `compress`, checked once and handed down through its steps."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, _transforms, _wrappers
from weightbook._base import arguments, presets, terminal
from weightbook.compression import _objective
from weightbook.compression._plan import MAX_BITS, Choice, Plan, parse_choice
from weightbook.export._reading import check_no_table
from weightbook.export._runtime.target import Target
from weightbook.export._runtime_files import recipe_for
from weightbook.export._targets import target_named

_GOALS = "bits", "target_bytes", "max_error", "plan"


@dataclasses.dataclass
class Request:
    """`compress` describes the fields. Making one raises for whatever is wrong with them.

    Attributes:
        rules: The entries of `overrides`.
        target: The runtime whose kinds of codebook to use, or None for the packed file's.
        show: Whether to print the steps.
    """

    model: keras.Model
    bits: int | None
    target_bytes: float | None
    max_error: float | None
    plan: Any
    sparsity: Any
    runtime: str | None
    activations: str | None
    entropy_coding: bool | None
    calibration_data: Any
    outputs: str
    overrides: Any
    batch_size: int | None
    tuning_steps: int | None
    min_size: int
    in_place: bool
    verbose: bool
    progress: bool

    def __post_init__(self) -> None:
        self.sparsity = _parse_sparsity(self.sparsity)
        self._check_goal()
        _objective.check_kind(self.outputs)
        if self.tuning_steps is not None:
            arguments.integer("tuning_steps", self.tuning_steps, 0)
        arguments.integer("min_size", self.min_size, 0)
        shows_slow_steps = arguments.flag("progress", self.progress)
        self.show: terminal.Show = True if self.verbose else None if shows_slow_steps else False
        self.plan, self.rules = _as_plan(self.plan), _rules(self.overrides)
        self.target = self._checked_target()
        if self.outputs == "auto" and self.max_error is not None:
            self.outputs = "values"  # Which is what `max_error` measures.
        elif self.outputs == "auto" and self.plan is not None:
            self.outputs = self.plan.outputs
        self._check_model()

    @property
    def only_prunes(self) -> bool:
        return bool(self.sparsity) and all(getattr(self, name) is None for name in _GOALS)

    @property
    def is_calibrated(self) -> bool:
        return self.calibration_data is not None

    def _check_goal(self) -> None:
        given = [name for name in _GOALS if getattr(self, name) is not None]
        if self.only_prunes and (self.runtime or self.entropy_coding):
            raise ValueError(
                "runtime and entropy_coding are for integers. Give bits or a size too."
            )
        if len(given) != 1 and not self.only_prunes:
            got = " and ".join(given) or "none"
            raise ValueError(f"Give one of {', '.join(_GOALS)}, as in bits=4; got {got}.")
        if self.bits is not None:
            arguments.integer("bits", self.bits, 1, MAX_BITS)
        for name in {"target_bytes", "max_error"}.intersection(given):
            arguments.positive(name, getattr(self, name))
        if self.max_error is not None and not self.is_calibrated:
            raise ValueError("max_error is measured on the outputs, so it needs calibration_data.")

    def _checked_target(self) -> Target | None:
        is_coded = self.entropy_coding is not None and arguments.flag(
            "entropy_coding", self.entropy_coding
        )
        planned = target_named(None if self.plan is None else self.plan.runtime)
        if not (target := target_named(self.runtime) or planned):
            if self.activations is not None:
                raise ValueError("activations are those of a runtime's file. Give runtime too.")
            return None
        if planned and planned.has_grids != target.has_grids:
            raise ValueError(
                f"The plan is for {planned.name}, not {target.name}. Leave runtime out."
            )
        if self.activations is not None:
            name = f"For {target.title}, activations"
            arguments.one_of(name, self.activations, target.activations)
        if self.bits not in (None, *target.bits):
            *others, last = map(str, target.bits)
            raise ValueError(
                f"The kernels of {target.name} take {', '.join(others)} or {last} bits; got "
                f"bits={self.bits}. For a size in between, give target_bytes."
            )
        if is_coded:
            raise ValueError(
                f"entropy_coding is for the packed file. Leave it out for {target.name}."
            )
        return target

    def _check_model(self) -> None:
        _model.check_model(self.model)
        if (count := self.model.count_params()) > presets.MAX_WEIGHTS:
            raise presets.too_large(self.model.name, count)
        stages, in_place = _transforms.Stage, arguments.flag("in_place", self.in_place)
        _wrappers.check_before(self.model, stages.PRUNED if in_place else stages.CLUSTERED)
        if self.target_bytes is not None:
            check_no_table(self.model, "The file that target_bytes is for")
            if target := self.target:  # Its size is found by writing it.
                recipe_for(target, None, target.encoding, self.activations, self.is_calibrated)


def _as_plan(plan: Any) -> Plan | None:
    if plan is None or isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike):
        return Plan.load(plan)
    if isinstance(plan, Mapping):
        return Plan(plan)
    raise ValueError(f"plan must be a Plan or the path of one; got {type(plan).__name__}.")


def _parse_sparsity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return arguments.m_by_n("sparsity", value)
    return None if value is None else arguments.share("sparsity", value)


def _rules(overrides: Any) -> list[_model.Rule]:
    if isinstance(overrides, Mapping):
        overrides = {s: vars(v) if isinstance(v, Choice) else v for s, v in overrides.items()}
    return _model.parse_overrides(overrides, _parse_options)


def _parse_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """One entry of `overrides`. Its bits and granularity are one choice, replaced as a whole."""
    options, parsed = _model.in_bits(given), dict[str, Any]()
    known = "bits", "granularity", "min_size", "preserve_sparsity", "sparsity"
    arguments.reject_unknown(options, known)
    if "sparsity" in options:
        parsed["sparsity"] = _parse_sparsity(options.pop("sparsity"))
    if "min_size" in options:
        parsed["min_size"] = arguments.integer("min_size", options.pop("min_size"), 0)
    if (name := "preserve_sparsity") in options:
        parsed[name] = arguments.flag(name, options.pop(name))
    if options or not parsed:
        parsed["choice"] = parse_choice(options)
    return parsed
