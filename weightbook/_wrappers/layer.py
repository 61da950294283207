"""The layer that runs another with transformed weights. It knows only `Transform`'s interface."""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._compat import keras_layers, keras_scopes
from weightbook._transforms import (
    Source,
    Stage,
    Transform,
    keras_methods,
    shadowing,
    stack,
    substitution,
)
from weightbook._wrappers.lora import UnmergedLora
from weightbook.distribute._training.unprepared import check_prepared


@dataclasses.dataclass
class _State:
    """A wrapper's members that Keras must not track. It does not look inside a dataclass."""

    options: Any
    unmerged_lora: UnmergedLora
    # Those that this wrapper made. Some weights have several.
    transforms: list[Transform] = dataclasses.field(default_factory=list)
    # Each weight's top transform, including those of the wrappers inside. A call applies these.
    applied: list[Transform] = dataclasses.field(default_factory=list)


class Wrapper(keras.Layer, _model.Transparent):
    """Holds the transforms of a layer's weights, and applies them whenever it is called.

    A subclass calls `_wrap` in place of `__init__`, and defines the three attributes,
    `_create_transforms` and the config of its options. Its methods are private because a wrapped
    model forwards public names to the model inside it. To stack techniques, one wrapper goes
    around another.
    """

    _stage: Stage
    _format_name: str
    _format_version: int

    def _wrap(self, layer: keras.Layer, options: Any, name: str | None) -> None:
        """Takes over `layer`. `options` belong to the subclass, which reads `options_of`."""
        _model.check_layer(layer, "layer")
        # Keras reads the signature of `call` to decide who gets masks and `training`.
        self.__dict__["call"] = call = functools.partial(type(self).call, self)
        vars(call).update(__signature__=_signature_with_training(layer.call), __name__="call")
        # A quantized layer's policy would make Keras call the wrapper as a quantized layer too.
        policy = layer.dtype_policy
        policy = policy.name.rpartition("_from_")[2] if layer.quantization_mode else policy
        super().__init__(name=name or layer.name, dtype=policy, autocast=False)
        keras_layers.take_call_conventions(self, layer)
        self.supports_masking = True
        self.supports_jit = layer.supports_jit
        self.layer = layer
        self._state = _State(options, UnmergedLora(layer))
        if _model.is_built(layer):
            self._add_transforms()

    def _create_transforms(self) -> list[Transform]:
        """The top transform for each weight that gets any. It must not change the layer."""
        raise NotImplementedError

    def _sources(self, keys: Collection[str]) -> dict[str, Source]:
        """What these weights read as so far. It raises if one cannot get this wrapper's stage."""
        weights = {weight.key: weight for weight in _model.weights(self.layer)}
        if missing := [key for key in keys if key not in weights]:
            raise ValueError(
                f"{self.layer.name} was saved with the {self._stage} weight {missing[0]}, and has "
                "none now. Load it with the code that saved it, and give a subclass a build() "
                "method."
            )
        tops = {key: weights[key].transform for key in keys}
        inside = set(transforms_in(self.layer))
        for key, top in tops.items():
            if top is not None and (top not in inside or top.stage >= self._stage):
                raise ValueError(
                    f"{key} of {self.layer.name} is already {top.stage}. Work on a copy, with "
                    "in_place=False, and treat layers that share a weight as one model."
                )
        _model.check_weights(list(weights.values()), set(keys))
        return {key: top or substitution.Latent(weights[key]) for key, top in tops.items()}

    def _attach(self) -> None:
        """Called once nothing can fail any more, for changes to the layer."""

    def _options_for_copy(self) -> Any:
        """Options that give transforms like these. Their state is assigned afterwards."""
        return self._state.options

    def _options_config(self) -> dict[str, Any]:
        """What the options add to the wrapper's config."""
        raise NotImplementedError

    @classmethod
    def _read_options(cls, config: Mapping[str, Any], custom_objects: Any) -> Any:
        """Undoes `_options_config`, of this version or an older one."""
        raise NotImplementedError

    def _copy_around(self, layer: keras.Layer) -> keras.Layer:
        copied = wrap(type(self), layer, self._options_for_copy(), self.name)
        keras_layers.take_call_conventions(copied, self)
        # If a wrapper inside was left out, the copy has taken over its transforms. So each
        # variable's source is looked for in the weight's whole stack.
        tops = {w.key: w.transform for w in _model.weights(self)}
        keys = {id(w.variable): w.key for w in _model.weights(copied)}
        for theirs in transforms_of(copied):
            top = tops[keys[id(theirs.weight.variable)]]
            ours = {role: v for each in stack(top) for role, v in each.state().items()}
            for role in theirs.state().keys() & ours.keys():
                theirs.state()[role].assign(ours[role])
        for variable, target in zip(_shared_state(self), _shared_state(copied), strict=True):
            target.assign(variable)
        return copied

    def _add_transforms(self) -> None:
        with keras.name_scope(self.name):
            tops = self._create_transforms()
        # Nothing has changed the layer so far, so an error above leaves it as it was.
        for i, top in enumerate(tops):
            is_new = functools.partial(operator.is_not, top.weight.transform)
            for transform in itertools.takewhile(is_new, stack(top)):
                for role, variable in transform.state().items():
                    setattr(self, f"{role}_{i}", variable)
                transform.attach()
                self._state.transforms.append(transform)
            substitution.hook(top)
        applied = (each.weight.transform for each in transforms_in(self))
        self._state.applied = list(dict.fromkeys(filter(None, applied)))
        self._attach()
        shadowing.shadow_methods(self.layer)
        self.built = True

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            if not self.layer.built:
                self.layer.build(input_shape)
            self._build_inner_layers(input_shape)
            self._add_transforms()

    def _build_inner_layers(self, input_shape: Any) -> None:
        """A custom layer's `build` may leave them for the first call, which would be too late."""
        if unbuilt := [layer.name for layer in _model.layers(self.layer) if not layer.built]:
            try:
                self.layer(keras.tree.map_shape_structure(keras.KerasTensor, input_shape))
            except Exception as error:  # It is the user's code, and may need other arguments.
                raise ValueError(
                    f"build() leaves {unbuilt[0]} of {self.name} unbuilt, so it would not be "
                    f"{self._stage}. Call {self.name} on a batch instead."
                ) from error

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            # A transform may read the weights in NumPy, so they must be created eagerly.
            with tf.init_scope():
                if not self.layer.built:
                    specs, keyword_specs = keras.tree.map_structure(_symbolic, (args, kwargs))
                    self.layer(*specs, **keyword_specs)
                self._add_transforms()
        return super().__call__(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        check_prepared(self)
        training = self._training_argument(args, kwargs)
        may_train = tf.is_tensor(training) or bool(training)
        with substitution.substituted(self._state.applied, may_train):
            return self.layer(*args, **kwargs)

    def _training_argument(self, args: Any, kwargs: Any) -> Any:
        return inspect.signature(self.call).bind(*args, **kwargs).arguments.get("training")

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        keras_methods.quantize(self)

    def save_own_variables(self, store: Any) -> None:
        keras_methods.note_saving(self)
        super().save_own_variables(store)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if "training" not in inspect.signature(self.layer.call).parameters:
            kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        masks = self.layer.supports_masking
        return self.layer.compute_mask(inputs, previous_mask) if masks else None

    @property
    def input_dtype(self) -> Any:
        return self.layer.input_dtype

    @property
    def trainable(self) -> bool:
        return self.layer.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.layer.trainable = value

    @property
    def _unmerged_lora(self) -> UnmergedLora:
        # Keras saves and loads whatever dir() shows, and a name with an underscore comes last.
        return self._state.unmerged_lora

    def get_config(self) -> dict[str, Any]:
        for top in self._state.applied if keras_scopes.is_using_h5() else ():
            top.weight.variable.is_saved_with_wrapper = True  # So the file needs its latent values.
        layer = keras.saving.serialize_keras_object(self.layer)
        head = {"format_version": self._format_version, "name": self.name, "layer": layer}
        return head | self._options_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        if (version := config.get("format_version")) not in range(1, cls._format_version + 1):
            remedy = "Upgrade weightbook." if version else "If tfmot saved it, strip it there."
            raise ValueError(
                f"{config.get('name')} was saved in {cls._format_name} format {version}, and this "
                f"weightbook reads up to format {cls._format_version}. {remedy}"
            )
        layer = keras.saving.deserialize_keras_object(config["layer"], custom_objects)
        return wrap(cls, layer, cls._read_options(config, custom_objects), config["name"])

    def get_build_config(self) -> dict[str, Any] | None:
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        # Keras has built the layer by now, from the layer's own config.
        if not self.built:
            self._add_transforms()


_Wrapper = TypeVar("_Wrapper", bound=Wrapper)


def wrap(cls: type[_Wrapper], layer: keras.Layer, options: Any, name: str | None) -> _Wrapper:
    """Makes a wrapper from options that are already checked, without the public constructor."""
    wrapper = cls.__new__(cls)
    wrapper._wrap(layer, options, name)  # noqa: SLF001
    return wrapper


def wrappers(root: keras.Layer) -> list[Wrapper]:
    """Every wrapper in `root`, which may be one itself."""
    return [layer for layer in _model.layers(root) if isinstance(layer, Wrapper)]


def transforms_of(wrapper: Wrapper) -> list[Transform]:
    return wrapper._state.transforms  # noqa: SLF001


def transforms_in(root: keras.Layer) -> list[Transform]:
    """The transforms of every wrapper in `root`."""
    return [transform for wrapper in wrappers(root) for transform in transforms_of(wrapper)]


def options_of(wrapper: Wrapper) -> Any:
    return wrapper._state.options  # noqa: SLF001


def check_before(root: keras.Layer, stage: Stage) -> None:
    """Checks that `root` has no wrapper of this stage, or of a later one."""
    for wrapper in wrappers(root):
        if (reached := stage_of(wrapper)) >= stage:
            raise ValueError(
                f"{wrapper.name} is already {reached}. Call {reached.stripper} first. The order "
                "is to prune, to cluster and then to quantize."
            )


def stage_of(wrapper: Wrapper) -> Stage:
    return wrapper._stage  # noqa: SLF001


def _shared_state(wrapper: Wrapper) -> list[keras.Variable]:
    """The wrapper's variables that belong to no one transform."""
    taken = {id(v) for transform in transforms_of(wrapper) for v in transform.state().values()}
    return [v for v in keras_layers.own_variables(wrapper) if id(v) not in taken]


def _signature_with_training(call: Any) -> inspect.Signature:
    signature = inspect.signature(call)
    if "training" in signature.parameters:
        return signature
    training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), training], key=lambda p: p.kind)
    return signature.replace(parameters=parameters)


def _symbolic(value: Any) -> Any:
    """A `KerasTensor` in place of a tensor. Any other argument stays as it is."""
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    if isinstance(value, keras.KerasTensor):
        sparse, ragged = value.sparse, value.ragged
    else:
        sparse, ragged = isinstance(value, tf.SparseTensor), isinstance(value, tf.RaggedTensor)
    return keras.KerasTensor(tuple(value.shape), value.dtype, sparse=sparse, ragged=ragged)
