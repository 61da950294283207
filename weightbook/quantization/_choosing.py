"""Decides which weights and activations of a model are quantized, and how."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, _stacking
from weightbook._base import arguments
from weightbook._model import Tier, Weight
from weightbook.quantization._activations import placement
from weightbook.quantization._custom import QuantizeConfig
from weightbook.quantization._schemes import DefaultNBitQuantizeScheme
from weightbook.quantization._settings import Settings, parse_bits
from weightbook.quantization._wrapper import Choices, custom_quantizers


def parse_overrides(overrides: _model.Overrides | None) -> list[_model.Rule]:
    def parse(options: Mapping[str, Any]) -> dict[str, Any]:
        arguments.reject_unknown(options, ["bits"])
        return {name: parse_bits(name, value) for name, value in options.items()}

    return _model.parse_overrides(overrides, parse)


def choose(
    model: keras.Model,
    marked: Mapping[str, QuantizeConfig | None],
    scheme: DefaultNBitQuantizeScheme,
    rules: list[_model.Rule],
) -> Choices:
    """`marked` has the keys of the layers to quantize, each with its config if it has one."""
    layers, weights = _model.layers_by_key(model), _model.weights(model)
    configs = {key: config for key, config in marked.items() if config is not None}
    by_layer_id = {id(layers[key]): config for key, config in marked.items()}

    def classify(weight: Weight) -> tuple[Tier, str]:
        marks = [by_layer_id[id(x)] for x in weight.ancestors if id(x) in by_layer_id]
        tier, reason = _model.classify(weight)
        if not marks or marks[-1] is not None:
            return Tier.IMPOSSIBLE, "left to a QuantizeConfig" if marks else "not annotated"
        # An int8 file has no float convolutions.
        return (
            (Tier.KERNEL, "") if tier is Tier.SENSITIVE and weight.is_depthwise else (tier, reason)
        )

    chosen = _model.select(weights, classify, rules).chosen
    found = _placement(model, [weight for weight in weights if weight.key in chosen], configs)
    custom, by_key = custom_quantizers(model, configs), {}
    for weight in weights:
        kept = _stacking.found_settings(weight)
        if weight.key in chosen:
            bits = chosen[weight.key].get("bits", scheme.num_bits_weight)
            settings = Settings(
                bits, not scheme.disable_per_axis, found.norms.get(weight.key), kept
            )
            by_key[weight.key] = _keeping_clusters(weight, settings)
        elif kept or weight.key in custom:
            by_key[weight.key] = Settings(None, kept=kept)
    return Choices(by_key, found.sites, configs)


def _keeping_clusters(weight: Weight, settings: Settings) -> Settings:
    """The values of a codebook must share a scale, or each channel would round them differently."""
    if isinstance(settings.kept, _stacking.Settings):
        spec = settings.kept.spec(weight)
        bits = settings.bits if spec.is_plain else None
        return Settings(bits, spec.axis is not None, None, settings.kept)
    return dataclasses.replace(settings, norm=None) if settings.per_channel else settings


def _placement(
    model: keras.Model, weights: list[Weight], configs: Mapping[str, QuantizeConfig]
) -> placement.Placement:
    try:
        return placement.place(model, weights, configs)
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        cause = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
        warnings.warn(
            f"Only the weights of {model.name} are quantized, as it cannot be traced ({cause}). "
            "For its activations too, make a keras.Model that calls it on keras.Input tensors.",
            stacklevel=2,
        )
        return placement.Placement([], {})
