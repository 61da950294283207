"""`quantize_model` and `quantize_apply`, and `strip_quantization`, which undoes them."""

from collections.abc import Mapping
from typing import Any

import keras

from weightbook import _model, _stacking, _transforms, _wrappers
from weightbook._base import arguments
from weightbook._codebooks import Codebook
from weightbook.distribute._cluster.variables import scope_of
from weightbook.quantization import _annotation, _choosing
from weightbook.quantization._annotation import AnnotatedModel, QuantizeAnnotate
from weightbook.quantization._custom import QuantizeConfig
from weightbook.quantization._schemes import DefaultNBitQuantizeScheme
from weightbook.quantization._settings import parse_bits
from weightbook.quantization._weight import QuantizedWeight
from weightbook.quantization._wrapper import Options, QuantizedModel


def quantize_model(
    to_quantize: keras.Model,
    quantized_layer_name_prefix: str = "quant_",
    *,
    bits: int = 8,
    overrides: _model.Overrides | None = None,
    in_place: bool = False,
) -> Any:
    """Makes a model train with its weights and activations rounded as in an int8 file.

    >>> aware = wb.quantization.quantize_model(wb.cluster_weights(model, 4))
    >>> aware.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = aware.fit(x, y, verbose=0)
    >>> wb.export.save_litert(aware, "mlp.tflite", encoding="int8").error < 0.01
    True

    A weight that was pruned keeps its zeros, and one that was clustered keeps its number of
    clusters, whether or not the model has been stripped since. Calls with `training=True` learn the
    ranges of the activations, which are not rounded before the first such call.

    Args:
        to_quantize: A built model.
        quantized_layer_name_prefix: Has no effect. The layers keep their names.
        bits: The width of the weights: 8, 4 or 2.
        overrides: For key patterns or layer types, as in `cluster_weights`: `{"bits": 8}`, or None
            to leave those weights, and their products, in floats.
        in_place: Quantize `to_quantize` itself, and not a copy of it.

    Returns:
        A model to compile.

    Raises:
        ValueError: For a bad argument, or a model that cannot be quantized or copied.
    """
    _model.check_layer(to_quantize, "to_quantize")
    scheme = DefaultNBitQuantizeScheme(num_bits_weight=parse_bits("bits", bits))
    marked = {"": None} | _annotation.annotations(to_quantize)
    rules, in_place = _choosing.parse_overrides(overrides), arguments.flag("in_place", in_place)
    return _quantize(to_quantize, marked, scheme, rules, in_place)


def quantize_apply(
    model: keras.Model,
    scheme: DefaultNBitQuantizeScheme | None = None,
    quantized_layer_name_prefix: str = "quant_",
) -> Any:
    """`quantize_model` for only the layers that are annotated.

    >>> def annotate(layer):
    ...     is_chosen = layer.name == "hidden"
    ...     return wb.quantization.quantize_annotate_layer(layer) if is_chosen else layer
    >>> annotated = keras.models.clone_model(model, clone_function=annotate)
    >>> aware = wb.quantization.quantize_apply(annotated)
    >>> wb.quantization.bits(aware)
    {'hidden/kernel': 8}

    Args:
        model: A built model with annotated layers, or one from `quantize_annotate_model`.
        scheme: By default, `Default8BitQuantizeScheme()`.
        quantized_layer_name_prefix: Has no effect.
    """
    _model.check_layer(model, "model")
    if not isinstance(scheme, DefaultNBitQuantizeScheme | None):
        raise ValueError(f"scheme must be one of weightbook.quantization's; got {scheme!r}.")
    if not (marked := _annotation.annotations(model)):
        raise ValueError(
            f"No layer of {model.name} is annotated. Use quantize_annotate_layer or quantize_model."
        )
    return _quantize(model, marked, scheme or DefaultNBitQuantizeScheme(), [], in_place=False)


def strip_quantization(model: Any) -> Any:
    """Returns the model as it was before it was quantized, with the rounded weights.

    >>> stripped = wb.quantization.strip_quantization(wb.quantization.quantize_model(model, bits=2))
    >>> type(stripped).__name__, len(np.unique(stripped.get_layer("logits").kernel[:, 0]))
    ('Sequential', 3)

    Its activations are floats, and their ranges are gone. So export the quantized model itself. The
    result is an uncompiled copy, which is still pruned or clustered if the model was.
    """
    _model.check_layer(model, "model")
    tops = {weight.key: weight.transform for weight in _model.weights(model)}
    rounded = {key: top.describe() for key, top in tops.items() if isinstance(top, QuantizedWeight)}
    stripped = _wrappers.strip(model, _transforms.Stage.QUANTIZED)
    # A clustered weight computes with its centroids, and so those must be rounded too.
    for key, clustered in _stacking.clustered_weights(stripped).items():
        if isinstance(book := rounded.get(key), Codebook) and not clustered.is_custom:
            clustered.assign(book)
    return stripped


def strip_clustering_cqat(to_strip: Any) -> Any:
    """tfmot's name for `strip_clustering` on a quantized model. No exporter needs it.

    >>> aware = wb.quantization.quantize_model(wb.cluster_weights(model, 4))
    >>> np.array_equal(wb.quantization.strip_clustering_cqat(aware)(x), aware(x))
    True
    """
    return _stacking.strip(to_strip, _transforms.Stage.CLUSTERED)


def quantize_scope(*args: Mapping[str, Any]) -> Any:
    """A scope in which Keras can load quantized models. Only .h5 files and custom classes need it.

    >>> wb.quantization.quantize_model(model).save("model.h5")
    >>> with wb.quantization.quantize_scope():
    ...     loaded = keras.saving.load_model("model.h5")
    >>> list(wb.quantization.bits(loaded))
    ['hidden/kernel', 'logits/kernel']

    Args:
        *args: Dicts of custom classes by name, such as those of a `QuantizeConfig`.
    """
    objects = {cls.__name__: cls for cls in (QuantizedModel, QuantizeAnnotate, AnnotatedModel)}
    return keras.saving.custom_object_scope(objects | {k: v for x in args for k, v in x.items()})


def _quantize(
    model: keras.Model,
    marked: Mapping[str, QuantizeConfig | None],
    scheme: DefaultNBitQuantizeScheme,
    rules: list[_model.Rule],
    in_place: bool,
) -> QuantizedModel:
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"{model.name} is a layer. Annotate it in a model, and use quantize_apply."
        )
    _model.check_model(model)
    if inner := next((x for x in _wrappers.wrappers(model) if isinstance(x, QuantizedModel)), None):
        raise ValueError(f"{inner.name} is already quantized. Call strip_quantization first.")
    with scope_of(model.weights):
        if not in_place:
            (model,) = _wrappers.copies(
                [model], "model", lambda x: not isinstance(x, QuantizeAnnotate)
            )
        choices = _choosing.choose(model, marked, scheme, rules)
        return _wrappers.wrap(QuantizedModel, model, Options(choices), None)
