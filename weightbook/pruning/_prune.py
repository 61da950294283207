"""`prune_low_magnitude`, and `strip_pruning`, which undoes it."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from weightbook import _model, _stacking, _transforms, _wrappers
from weightbook._base import arguments
from weightbook.pruning import _settings
from weightbook.pruning._policies import PruningPolicy
from weightbook.pruning._schedules import ConstantSparsity, PruningSchedule
from weightbook.pruning._selection import Options
from weightbook.pruning._transform import PrunedWeight
from weightbook.pruning._wrapper import PrunedModel, PruneLowMagnitude


def prune_low_magnitude(
    to_prune: Any,
    pruning_schedule: PruningSchedule | None = None,
    block_size: tuple[int, int] = (1, 1),
    block_pooling_type: str = "AVG",
    pruning_policy: PruningPolicy | None = None,
    sparsity_m_by_n: tuple[int, int] | None = None,
    *,
    overrides: _model.Overrides | None = None,
    min_size: int = 0,
    in_place: bool = False,
    name: str | None = None,
    input_shape: Sequence[int | None] | None = None,
    **unknown: Any,
) -> Any:
    """Sets the smallest values of each kernel to zero while the model trains.

    >>> schedule = wb.pruning.PolynomialDecay(0.0, 0.75, begin_step=0, end_step=6, frequency=2)
    >>> pruned = wb.pruning.prune_low_magnitude(model, schedule)
    >>> pruned.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> history = pruned.fit(x, y, batch_size=8, verbose=0)
    >>> float(np.mean(wb.pruning.strip_pruning(pruned).get_layer("hidden").kernel == 0))
    0.75

    The schedule follows the steps of any Keras optimizer, and prunes in calls with `training=True`.
    A value that is pruned stays zero. The same weights are chosen as by `cluster_weights`.

    Args:
        to_prune: A model, a layer, or a list of layers. If it was clustered and then stripped, it
            keeps its number of clusters.
        pruning_schedule: When to prune, and how much. By default, half at the first step.
        block_size: Prune whole blocks of this many rows and columns. The columns are along a
            kernel's last axis, and the rows along all the others.
        block_pooling_type: Whether a block's size is the `"AVG"` or the `"MAX"` of its values'.
        pruning_policy: Checks the model, and limits which layers are pruned.
        sparsity_m_by_n: In place of the schedule, prune m of each n neighbouring inputs of a unit,
            at the first step.
        overrides: Other settings for some weights, as in `cluster_weights`: a dict of the
            arguments above, apart from the policy, or None to leave those weights alone.

    `min_size`, `in_place`, `name` and `input_shape` are as in `cluster_weights`.

    Returns:
        A model to compile, a layer, or a list of layers.

    Raises:
        ValueError: For a bad argument, or a model that cannot be pruned or copied.
    """
    arguments.reject_unknown(unknown, inspect.signature(prune_low_magnitude).parameters)
    if pruning_schedule is None:
        pruning_schedule = ConstantSparsity(0.5, 0)
    fields = {
        "pruning_schedule": pruning_schedule,
        "block_size": block_size,
        "block_pooling_type": block_pooling_type,
        "sparsity_m_by_n": sparsity_m_by_n,
        "min_size": min_size,
    }
    settings = _settings.Settings(**_settings.parse(fields))
    rules = _model.parse_overrides(overrides, _settings.parse)
    if not isinstance(pruning_policy, PruningPolicy | None):
        raise ValueError(f"pruning_policy must be a PruningPolicy; got {pruning_policy!r}.")

    def wrap(layer: keras.Layer) -> keras.Layer:
        return _wrap(layer, Options(settings, rules, policy=pruning_policy), name, input_shape)

    return _wrappers.wrap_each(to_prune, "to_prune", in_place, wrap, bool(rules or name))


def step(model: keras.Layer) -> None:
    """Tells a pruned model that its weights have taken a step. A Keras optimizer does so itself.

    >>> pruned = wb.pruning.prune_low_magnitude(model, wb.pruning.ConstantSparsity(0.5, 2))
    >>> weights = pruned.trainable_weights
    >>> for _ in range(2):
    ...     with tf.GradientTape() as tape:
    ...         loss = tf.reduce_mean(pruned(x, training=True) ** 2)
    ...     for weight, gradient in zip(weights, tape.gradient(loss, weights)):
    ...         _ = weight.assign_sub(0.1 * gradient)
    ...     wb.pruning.step(pruned)
    >>> wb.pruning.sparsity(pruned)["hidden/kernel"]
    0.5

    Call it in a loop that changes the weights in any other way. It can be part of a `tf.function`,
    and runs on each replica. Several calls with no training call between them count as one.
    """
    _model.check_layer(model, "model")
    if not (clocks := {each.listener: None for each in _pruned_weights(model)}):
        raise ValueError(f"{model.name} is not pruned. Give what prune_low_magnitude returned.")
    for clock in clocks:
        clock.step(True)


def strip_pruning(model: Any) -> Any:
    """Returns the original architecture, with the zeros in its weights.

    >>> pruned = wb.pruning.prune_low_magnitude(model)
    >>> outputs = pruned(x, training=True)
    >>> stripped = wb.pruning.strip_pruning(pruned)
    >>> type(stripped).__name__, int(np.sum(stripped.get_layer("hidden").kernel == 0))
    ('Sequential', 64)

    The result is an uncompiled copy, as that of `strip_clustering` is. If the model is also
    clustered or quantized, it stays so, and goes on keeping its zeros.
    """
    _model.check_layer(model, "model")
    pruned = _pruned_weights(model)
    if pruned and all(np.all(each.mask) for each in pruned):
        warnings.warn(
            f"Nothing in {model.name} has been pruned yet. Train it up to the schedule's steps, "
            "with training=True and a Keras optimizer.",
            stacklevel=2,
        )
    _stacking.codebooks(model)  # This brings the indices, which take the mask's place, up to date.
    return _wrappers.strip(model, _transforms.Stage.PRUNED)


def prune_scope() -> Any:
    """A scope in which Keras can load pruned models. Only .h5 files need it.

    >>> wb.pruning.prune_low_magnitude(model).save("model.h5")
    >>> with wb.pruning.prune_scope():
    ...     loaded = keras.saving.load_model("model.h5")
    >>> list(wb.pruning.sparsity(loaded))
    ['hidden/kernel', 'logits/kernel']
    """
    classes = PruneLowMagnitude, PrunedModel
    return keras.saving.custom_object_scope({cls.__name__: cls for cls in classes})


def _pruned_weights(model: keras.Layer) -> list[Any]:
    return [each for each in _wrappers.transforms_in(model) if isinstance(each, PrunedWeight)]


def _wrap(
    layer: keras.Layer, options: Options, name: str | None, input_shape: Sequence[int | None] | None
) -> keras.Layer:
    is_model = isinstance(layer, keras.Model)
    if isinstance(layer, PruneLowMagnitude) and not is_model:  # As `clone_model` may pass one.
        return layer
    if isinstance(layer, _wrappers.Wrapper):
        _wrappers.check_before(layer, _transforms.Stage.PRUNED)
    if is_model and options.policy:
        options.policy.ensure_model_supports_pruning(layer)
    wrapper = _wrappers.wrap(PrunedModel if is_model else PruneLowMagnitude, layer, options, name)
    _wrappers.set_input_shape(wrapper, input_shape)
    if is_model and wrapper.built and not _wrappers.transforms_of(wrapper):
        warnings.warn(f"{layer.name} has no weight left to prune.", stacklevel=6)
    return wrapper
