"""The model that `quantize_model` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _model, _stacking, _transforms, _wrappers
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
class Choices:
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
        weights = [[key, each.to_config()] for key, each in self.by_key.items()]
        return {"plan": weights, "sites": list(map(list, self.sites))}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], configs: dict[str, QuantizeConfig]
    ) -> "Choices":
        by_key = {key: Settings.from_config(each) for key, each in config["plan"]}
        return cls(by_key, [Site(*site) for site in config["sites"]], configs)

    def layer_keys(self) -> set[str]:
        norms = (settings.norm for settings in self.by_key.values() if settings.norm)
        return {*norms, *self.configs, *(site.layer for site in self.sites)}


@dataclasses.dataclass
class Options:
    """The choices, and the wrapper's members that Keras must not track."""

    choices: Choices
    start: Start = Start.FITTED
    ranges: Ranges = dataclasses.field(init=False)
    custom: list[CustomActivations] = dataclasses.field(init=False)


@keras.saving.register_keras_serializable("weightbook")
class QuantizedModel(_wrappers.ModelWrapper):
    """Runs a model with its weights and activations rounded as in an int8 file."""

    _stage = _transforms.Stage.QUANTIZED
    _format_name, _format_version = "quantization", 2

    def _create_transforms(self) -> list[Any]:
        options: Options = _wrappers.options_of(self)
        choices, layers = options.choices, _model.layers_by_key(self.layer)
        sources = self._sources(choices.by_key)
        if missing := sorted(choices.layer_keys() - layers.keys()):
            raise ValueError(
                f"{self.name} was saved with the layer {missing[0]}, and has none now. Load it "
                "with the code that saved it."
            )
        kept = {key: settings.kept for key, settings in choices.by_key.items()}
        tops = _stacking.stacks(sources, kept, options.start)
        for key, settings in choices.by_key.items():
            if settings.bits:
                norm = layers[settings.norm] if settings.norm else None
                tops[key] = QuantizedWeight(tops[key], settings, norm)
        for key, quantizer in custom_quantizers(self.layer, choices.configs).items():
            tops[key] = CustomQuantizedWeight(tops[key], quantizer, self)
        options.custom = [
            CustomActivations(k, layers[k], c, self) for k, c in choices.configs.items()
        ]
        options.ranges = ranges = Ranges(choices.sites)
        self.range_extents, self.range_updates = ranges.extents, ranges.updates
        return [top for key, top in tops.items() if top is not sources[key]]

    def _attach(self) -> None:
        ranges, layers = ranges_of(self), _model.layers_by_key(self.layer)
        positions: dict[str, dict[str, int]] = {}
        for position, site in enumerate(ranges.sites):
            positions.setdefault(site.layer, {})[site.place] = position
        for key, places in positions.items():
            sites.intercept(layers[key], functools.partial(_round, ranges, places), places)
        for custom in _wrappers.options_of(self).custom:
            custom.attach(lambda: ranges.is_learning)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        training = self._training_argument(args, kwargs)
        # A frozen model keeps its ranges, as a frozen BatchNorm keeps its statistics.
        learns = self.trainable and (tf.is_tensor(training) or training)
        with ranges_of(self).learning(training) if learns else contextlib.nullcontext():
            return super().call(*args, **kwargs)

    def _options_for_copy(self) -> Options:
        return Options(_wrappers.options_of(self).choices, Start.BLANK)

    def _in_words(self) -> str:
        rows = [(key, f"{width}-bit") for key, width in bits(self).items()]
        title = f"Quantized ({len(rows)}), with {len(ranges_of(self).sites)} activations"
        return f"{title}\n{terminal.format_table(rows, indent=2)}"

    def _options_config(self) -> dict[str, Any]:
        choices: Choices = _wrappers.options_of(self).choices
        configs = keras.saving.serialize_keras_object(list(map(list, choices.configs.items())))
        return {"quantize_configs": configs} | choices.to_config()

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Options:
        configs = keras.saving.deserialize_keras_object(config["quantize_configs"], custom_objects)
        return Options(Choices.from_config(config, dict(configs)), Start.QUICK)


def bits(model: keras.Layer) -> dict[str, int]:
    """The width of each weight that a scheme quantizes, by its key.

    >>> aware = wb.quantization.quantize_model(model, bits=4, overrides={"logits": {"bits": 8}})
    >>> wb.quantization.bits(aware)
    {'hidden/kernel': 4, 'logits/kernel': 8}
    """
    _model.check_layer(model, "model")
    tops = {weight.key: weight.transform for weight in _model.weights(model)}
    return {key: top.bits for key, top in tops.items() if isinstance(top, QuantizedWeight)}


def ranges_of(wrapper: QuantizedModel) -> Ranges:
    return _wrappers.options_of(wrapper).ranges


def has_learned_ranges(model: keras.Layer) -> bool:
    """Whether a part of the model is quantized, and each such part has been trained since."""
    parts = [ranges_of(x) for x in _wrappers.wrappers(model) if isinstance(x, QuantizedModel)]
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
