"""Marks the layers that `quantize_apply` is to quantize."""

from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, _transforms, _wrappers
from weightbook.quantization._custom import QuantizeConfig


@keras.saving.register_keras_serializable("weightbook")
class QuantizeAnnotate(_wrappers.Wrapper):
    """A wrapper that transforms nothing. Its options are a `QuantizeConfig`, or None."""

    _stage = _transforms.Stage.QUANTIZED
    _format_name, _format_version = "annotation", 1

    def _create_transforms(self) -> list[_transforms.Transform]:
        return []

    def _options_config(self) -> dict[str, Any]:
        return {"quantize_config": keras.saving.serialize_keras_object(_wrappers.options_of(self))}

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Any:
        return keras.saving.deserialize_keras_object(config["quantize_config"], custom_objects)


@keras.saving.register_keras_serializable("weightbook")
class AnnotatedModel(QuantizeAnnotate, _wrappers.ModelWrapper):
    """What `quantize_annotate_model` returns."""

    def _in_words(self) -> str:
        return "Annotated for quantize_apply"


def quantize_annotate_layer(
    to_annotate: keras.Layer, quantize_config: QuantizeConfig | None = None
) -> Any:
    """Marks a layer, with all the layers in it, for `quantize_apply`. It computes as before.

    >>> marked = wb.quantization.quantize_annotate_layer(keras.layers.Dense(16, name="hidden"))
    >>> annotated = keras.Sequential([keras.Input((8,)), marked, keras.layers.Dense(4, name="out")])
    >>> aware = wb.quantization.quantize_apply(annotated)
    >>> list(wb.quantization.bits(aware))
    ['hidden/kernel']

    Args:
        to_annotate: A layer, which may be unbuilt. It is not copied.
        quantize_config: How to quantize it, if not as the scheme says.
    """
    _model.check_layer(to_annotate, "to_annotate")
    if not isinstance(quantize_config, QuantizeConfig | None):
        raise ValueError(f"quantize_config must be a QuantizeConfig; got {quantize_config!r}.")
    cls = AnnotatedModel if isinstance(to_annotate, keras.Model) else QuantizeAnnotate
    return _wrappers.wrap(cls, to_annotate, quantize_config, None)


def quantize_annotate_model(to_annotate: keras.Model) -> Any:
    """Marks a whole model for `quantize_apply`. A layer that has a `QuantizeConfig` keeps it.

    >>> aware = wb.quantization.quantize_apply(wb.quantization.quantize_annotate_model(model))
    >>> wb.quantization.bits(aware)
    {'hidden/kernel': 8, 'logits/kernel': 8}
    """
    return quantize_annotate_layer(to_annotate)


def annotations(model: keras.Layer) -> dict[str, QuantizeConfig | None]:
    """The config of each marked layer, by its key."""
    marks = [x for x in _wrappers.wrappers(model) if isinstance(x, QuantizeAnnotate)]
    marks.sort(key=lambda mark: _wrappers.options_of(mark) is not None)  # A config wins.
    by_id = {id(_model.unwrapped(mark)): _wrappers.options_of(mark) for mark in marks}
    return {key: by_id[id(x)] for key, x in _model.layers_by_key(model).items() if id(x) in by_id}
