"""The model that `quantize_model` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, _stacking
from weightbook._base import terminal
from weightbook._stacking import Start
from weightbook.quantization._activations import sites
from weightbook.quantization._activations.ranges import Ranges
from weightbook.quantization._activations.sites import Site
from weightbook.quantization._custom import CustomActivations, CustomQuantizedWeight, QuantizeConfig
from weightbook.quantization._settings import Settings
from weightbook.quantization._weight import QuantizedWeight
from weightbook.quantization.quantizers import Quantizer


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a wrapper is to do. It is saved whole, so that a change of rules cannot change a model.

    Attributes:
        by_key: The settings of each weight that is quantized, or that only keeps what it had.
        sites: The activations that are rounded.
        configs: The layers that a `QuantizeConfig` covers, by their keys.
    """

    by_key: dict[str, Settings]
    sites: list[Site]
    configs: dict[str, QuantizeConfig] = dataclasses.field(default_factory=dict)

    def to_config(self) -> dict[str, Any]:
        """All but the `configs`."""
        return {"plan": _model.plan_to_config(self.by_key), "sites": list(map(list, self.sites))}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], configs: dict[str, QuantizeConfig]) -> "Plan":
        by_key = _model.plan_from_config(config["plan"], Settings.from_config)
        return cls(by_key, [Site(*site) for site in config["sites"]], configs)

    def layer_keys(self) -> set[str]:
        norms = (settings.norm for settings in self.by_key.values() if settings.norm)
        return {*norms, *self.configs, *(site.layer for site in self.sites)}


@dataclasses.dataclass
class Options:
    """A plan, and the wrapper's members that Keras must not track."""

    plan: Plan
    start: Start = Start.FITTED
    ranges: Ranges = dataclasses.field(init=False)
    custom: list[CustomActivations] = dataclasses.field(init=False)


@keras.saving.register_keras_serializable("weightbook")
class QuantizedModel(_model.ModelWrapper):
    """Runs a model with its weights and activations rounded as in an int8 file."""

    _stage = _model.Stage.QUANTIZED
    _format_name, _format_version = "quantization", 2

    def _create_transforms(self) -> list[Any]:
        options: Options = _model.options_of(self)
        plan, layers = options.plan, _model.layers_by_key(self.layer)
        sources = self._sources(plan.by_key)
        if missing := sorted(plan.layer_keys() - layers.keys()):
            raise ValueError(
                f"{self.name} was saved with the layer {missing[0]}, and has none now. Load it "
                "with the code that saved it."
            )
        kept = {key: settings.kept for key, settings in plan.by_key.items()}
        tops = _stacking.stacks(sources, kept, options.start)
        for key, settings in plan.by_key.items():
            if settings.bits:
                norm = layers[settings.norm] if settings.norm else None
                tops[key] = QuantizedWeight(tops[key], settings, norm)
        for key, quantizer in custom_quantizers(self.layer, plan.configs).items():
            tops[key] = CustomQuantizedWeight(tops[key], quantizer, self)
        options.custom = [CustomActivations(k, layers[k], c, self) for k, c in plan.configs.items()]
        options.ranges = ranges = Ranges(plan.sites)
        self.range_extents, self.range_updates = ranges.extents, ranges.updates
        return [top for key, top in tops.items() if top is not sources[key]]

    def _attach(self) -> None:
        ranges, layers = ranges_of(self), _model.layers_by_key(self.layer)
        positions: dict[str, dict[str, int]] = {}
        for position, site in enumerate(ranges.sites):
            positions.setdefault(site.layer, {})[site.place] = position
        for key, places in positions.items():
            sites.intercept(layers[key], functools.partial(_round, ranges, places), places)
        for custom in _model.options_of(self).custom:
            custom.attach(lambda: ranges.is_learning)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        training = self._training_argument(args, kwargs)
        # A frozen model keeps its ranges, as a frozen BatchNorm keeps its statistics.
        learns = self.trainable and (tf.is_tensor(training) or training)
        with ranges_of(self).learning(training) if learns else contextlib.nullcontext():
            return super().call(*args, **kwargs)

    def _options_for_copy(self) -> Options:
        return Options(_model.options_of(self).plan, Start.BLANK)

    def _in_words(self) -> str:
        rows = [(key, f"{width}-bit") for key, width in bits(self).items()]
        title = f"Quantized ({len(rows)}), with {len(ranges_of(self).sites)} activations"
        return f"{title}\n{terminal.format_table(rows, indent=2)}"

    def _options_config(self) -> dict[str, Any]:
        plan: Plan = _model.options_of(self).plan
        configs = keras.saving.serialize_keras_object(list(map(list, plan.configs.items())))
        return {"quantize_configs": configs} | plan.to_config()

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Options:
        configs = keras.saving.deserialize_keras_object(config["quantize_configs"], custom_objects)
        return Options(Plan.from_config(config, dict(configs)), Start.QUICK)


def bits(model: keras.Layer) -> dict[str, int]:
    """The width of each weight that a scheme quantizes, by its key.

    >>> aware = wb.quantization.quantize_model(model, bits=4, overrides={"logits": {"bits": 8}})
    >>> wb.quantization.bits(aware)
    {'hidden/kernel': 4, 'logits/kernel': 8}
    """
    _model.check_layer(model, "model")
    tops = {weight.key: _model.source_of(weight.variable) for weight in _model.weights(model)}
    return {key: top.bits for key, top in tops.items() if isinstance(top, QuantizedWeight)}


def ranges_of(wrapper: QuantizedModel) -> Ranges:
    return _model.options_of(wrapper).ranges


def has_learned_ranges(model: keras.Layer) -> bool:
    """Whether a part of the model is quantized, and each such part has been trained since."""
    parts = [ranges_of(x) for x in _model.wrappers(model) if isinstance(x, QuantizedModel)]
    return bool(parts) and all(np.any(each.updates) or not each.sites for each in parts)


def custom_quantizers(
    model: keras.Layer, configs: Mapping[str, QuantizeConfig]
) -> dict[str, Quantizer]:
    """The quantizer of each weight that a config asks for, by the weight's key."""
    keys, found = {id(weight.variable): weight.key for weight in _model.weights(model)}, {}
    layers = _model.layers_by_key(model)
    for key, config in configs.items():
        for variable, quantizer in config.get_weights_and_quantizers(layers[key]):
            if id(variable) not in keys:
                raise ValueError(
                    f"get_weights_and_quantizers must return variables of {layers[key].name}; got "
                    f"a {type(variable).__name__}."
                )
            found[keys[id(variable)]] = quantizer
    return found


def _round(ranges: Ranges, positions: dict[str, int], place: str, tensor: tf.Tensor) -> tf.Tensor:
    return ranges.round(positions[place], tensor)
