"""What a packed file or an exported checkpoint keeps of a quantized model, besides its weights."""

from typing import Any

import keras
import numpy as np

from weightbook import _model, _stacking, _wrappers
from weightbook._base.damage import reporting_damage, require
from weightbook.quantization._wrapper import Choices, Options, QuantizedModel, ranges_of

Record = dict[str, Any]


def quantization_record(model: keras.Layer) -> Record | None:
    """The choices and the ranges, as JSON values, if `model` is quantized as a whole."""
    if not isinstance(model, QuantizedModel):
        return None
    ranges = ranges_of(model)
    rows = np.hstack([ranges.extents.numpy(), ranges.updates.numpy()])
    return _wrappers.options_of(model).choices.to_config() | {"ranges": rows.tolist()}


def check_recordable(model: keras.Layer, what: str) -> None:
    """Refuses learned ranges that the record would leave out. `what` is the kind of file."""
    for wrapper in (x for x in _wrappers.wrappers(model) if isinstance(x, QuantizedModel)):
        if any(custom.has_variables for custom in _wrappers.options_of(wrapper).custom):
            cause = f"the ranges that a QuantizeConfig learns in {wrapper.name}"
        elif wrapper is not model and np.any(ranges_of(wrapper).updates):
            cause = f"the ranges of {wrapper.name}, which is only a part of {model.name}"
        else:
            continue
        raise ValueError(
            f"{what} cannot hold {cause}. Keep them with model.save, or call strip_quantization "
            "first to do without them."
        )


def check_record(model: keras.Layer, record: Record, path: str, wraps: bool) -> None:
    """Raises whatever `restore_ranges` would, or with `wraps`, `wrap_from_record`."""
    with reporting_damage(path, ValueError):
        choices, rows = Choices.from_config(record, {}), _rows(record)
        are_ranges = (
            len(rows) == len(choices.sites) and np.isfinite(rows).all() and (rows >= 0).all()
        )
        require(are_ranges, "the ranges of its activations do not fit")
    if isinstance(model, QuantizedModel):
        # Keras may have numbered the layers differently, so their keys are not compared.
        if [s.place for s in choices.sites] != [s.place for s in ranges_of(model).sites]:
            raise _stacking.misfit(path, "other activations are quantized there")
    elif wraps:
        keys = {*_model.layers_by_key(model), *(weight.key for weight in _model.weights(model))}
        if missing := sorted({*choices.by_key, *choices.layer_keys()} - keys):
            raise ValueError(
                f"{path} is quantized, and the model has no {missing[0]}. Quantize the model "
                "before you fill it."
            )


def restore_ranges(model: keras.Layer, record: Record) -> None:
    """Does nothing to a model that is not quantized."""
    if isinstance(model, QuantizedModel):
        ranges_of(model).extents.assign(_rows(record)[:, :2])
        ranges_of(model).updates.assign(_rows(record)[:, 2:])


def wrap_from_record(model: keras.Model, record: Record) -> QuantizedModel:
    """Wraps `model` itself, whose weights have been filled."""
    return _wrappers.wrap(QuantizedModel, model, Options(Choices.from_config(record, {})), None)


def _rows(record: Record) -> np.ndarray:
    return np.array(record["ranges"], np.float32).reshape(-1, 3)
