"""The layer that runs another with clustered weights."""

import contextvars
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from weightbook import _model
from weightbook._base import arguments
from weightbook._compat import keras_layers
from weightbook.clustering import _grouped, _lora, _options, _plan
from weightbook.clustering._options import CentroidInitialization, GradientAggregation, Settings
from weightbook.clustering._weight import ClusteredWeight

FORMAT_VERSION = 1

# Passes on the keys that are about to be clustered. A command sets one that also prints them.
progress: contextvars.ContextVar[Callable[[list[str]], Iterable[str]]]
progress = contextvars.ContextVar("progress", default=iter)


@dataclasses.dataclass
class _State:
    """What a wrapper knows, kept out of the reach of Keras's tracking."""

    settings: Settings
    rules: list[_plan.Rule]
    plan: _plan.Plan | None
    unmerged_lora: _lora.UnmergedLora
    weights: list[ClusteredWeight] = dataclasses.field(default_factory=list)
    record: dict[str, Any] | None = None


@keras.saving.register_keras_serializable("weightbook")
class ClusterWeights(keras.Layer, _model.Transparent):
    """Runs `layer` with each of its kernels replaced by the nearest of a few centroids.

    The wrapper takes over `layer` itself, where `cluster_weights` wraps a copy. It is
    called as `layer` is, and has its name. For each clustered weight it holds the centroids,
    which train, and the indices, which every replica computes and keeps for itself.

    Args:
        layer: Any layer, with all the layers inside it. It may be unbuilt.
        name: Another name for the wrapper.

    The other arguments are those of `cluster_weights`.
    """

    def __init__(
        self,
        layer: keras.Layer,
        number_of_clusters: int,
        cluster_centroids_init: CentroidInitialization | str = CentroidInitialization.OPTIMAL,
        preserve_sparsity: bool = False,
        cluster_per_channel: bool = False,
        cluster_gradient_aggregation: GradientAggregation | str = GradientAggregation.SUM,
        *,
        overrides: _plan.Overrides | None = None,
        min_size: int = 0,
        name: str | None = None,
        **unknown: Any,
    ) -> None:
        arguments.reject_unknown(unknown, inspect.signature(ClusterWeights).parameters)
        settings = Settings(
            number_of_clusters,
            cluster_centroids_init,
            preserve_sparsity,
            cluster_per_channel,
            cluster_gradient_aggregation,
            min_size,
        )
        self._set_up(layer, settings, _plan.parse_overrides(overrides), None, name)

    @classmethod
    def _around(cls, layer: keras.Layer, *arguments: Any) -> "ClusterWeights":
        wrapper = cls.__new__(cls)
        wrapper._set_up(layer, *arguments)
        return wrapper

    def _set_up(
        self,
        layer: keras.Layer,
        settings: Settings,
        rules: list[_plan.Rule],
        plan: _plan.Plan | None,
        name: str | None,
    ) -> None:
        _model.check_layer(layer, "layer")
        _model.check_unclustered(layer)
        # Keras reads the signature of `call` to decide who gets masks and `training`.
        self.__dict__["call"] = call = functools.partial(type(self).call, self)
        vars(call).update(__signature__=_with_training(layer.call), __name__="call")
        super().__init__(name=name or layer.name, dtype=layer.dtype_policy, autocast=False)
        keras_layers.take_call_conventions(self, layer)
        self.supports_masking = True
        self.supports_jit = layer.supports_jit
        self.layer = layer
        self._state = _State(settings, rules, plan, _lora.UnmergedLora(layer))
        if _model.is_built(layer):
            self._add_codebooks()

    def _add_codebooks(self) -> None:
        state, weights = self._state, _model.weights(self.layer)
        restored = state.plan is not None
        plan = _plan.make_plan(weights, state.settings, state.rules) if not restored else state.plan
        assert plan is not None
        by_key = {weight.key: weight for weight in weights}
        chosen = {key: s for key, s in plan.items() if isinstance(s, Settings)}
        if missing := [key for key in chosen if key not in by_key]:
            raise ValueError(
                f"{self.layer.name} was saved with the clustered weight {missing[0]}, and has none "
                "now. Load it with the code that saved it, and give a subclass a build() method."
            )
        _model.check_weights(weights, set(chosen))
        with keras.name_scope(self.name):
            keys = progress.get()(list(chosen))
            state.weights = [_clustered(by_key[key], chosen[key], restored) for key in keys]

        # Nothing above has changed the layer, so that an error leaves it as it was.
        state.plan = plan
        for i, weight in enumerate(state.weights):
            for role, variable in weight.state().items():
                setattr(self, f"{role}_{i}", variable)
            weight.attach()
        _model.shadow_methods(self.layer)
        self.built = True

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            if not self.layer.built:
                self.layer.build(input_shape)
            self._add_codebooks()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.built:
            # The centroids are found in NumPy, from values that must exist at once.
            with tf.init_scope():
                if not self.layer.built:
                    specs, keyword_specs = keras.tree.map_structure(_symbolic, (args, kwargs))
                    self.layer(*specs, **keyword_specs)
                self._add_codebooks()
        return super().__call__(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        training = inspect.signature(self.call).bind(*args, **kwargs).arguments.get("training")
        may_train = tf.is_tensor(training) or bool(training)
        with _model.substituted(self._state.weights, may_train):
            return self.layer(*args, **kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        if "training" not in inspect.signature(self.layer.call).parameters:
            kwargs.pop("training", None)
        return self.layer.compute_output_spec(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        masks = self.layer.supports_masking
        return self.layer.compute_mask(inputs, previous_mask) if masks else None

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            f"Quantizing {self.name} would lose its clusters. Call strip_clustering first."
        )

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
    def _unmerged_lora(self) -> _lora.UnmergedLora:
        # Keras saves what dir() shows, and takes names like this one after `layer`.
        return self._state.unmerged_lora

    def get_config(self) -> dict[str, Any]:
        state = self._state
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "settings": state.settings.to_config(),
            "overrides": [rule.to_config() for rule in state.rules],
            # Saved whole, so that a later change of the defaults cannot change this model.
            "plan": None if state.plan is None else _plan.plan_to_config(state.plan),
        } | ({} if state.record is None else {"record": json.dumps(state.record)})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ClusterWeights":
        if (version := config.get("format_version")) != FORMAT_VERSION:
            remedy = "Upgrade weightbook." if version else "If tfmot saved it, strip it there."
            raise ValueError(
                f"{config.get('name')} was saved in clustering format {version}, and this "
                f"weightbook reads format {FORMAT_VERSION}. {remedy}"
            )
        wrapper = cls._around(
            keras.saving.deserialize_keras_object(config["layer"], custom_objects),
            Settings(**_options.parse(config["settings"])),
            [_plan.Rule.from_config(rule) for rule in config["overrides"]],
            None if config["plan"] is None else _plan.plan_from_config(config["plan"]),
            config["name"],
        )
        set_record(wrapper, json.loads(config.get("record", "null")))
        return wrapper

    def get_build_config(self) -> dict[str, Any] | None:
        return {"built": True} if self.built else None

    def build_from_config(self, config: dict[str, Any]) -> None:
        # Keras has built the layer by now, from the layer's own config.
        if not self.built:
            self._add_codebooks()


def wrap(
    cls: type[ClusterWeights],
    layer: keras.Layer,
    settings: Settings,
    rules: list[_plan.Rule],
    name: str | None,
    plan: _plan.Plan | None = None,
) -> ClusterWeights:
    """Makes a wrapper from parsed options, or from the plan of state about to be loaded."""
    return cls._around(layer, settings, rules, plan, name)


def wrappers(root: keras.Layer) -> list[ClusterWeights]:
    return [layer for layer in _model.layers(root) if isinstance(layer, ClusterWeights)]


def plan_of(wrapper: ClusterWeights) -> _plan.Plan:
    """The wrapper's plan, by the keys within its layer. It is empty until the layer is built."""
    return wrapper._state.plan or {}


def weights_of(wrapper: ClusterWeights) -> list[ClusteredWeight]:
    return wrapper._state.weights


def record_of(layer: keras.Layer) -> dict[str, Any] | None:
    """What `compress` chose and measured, as JSON values, if it made `layer`."""
    return layer._state.record if isinstance(layer, ClusterWeights) else None


def set_record(wrapper: ClusterWeights, record: dict[str, Any] | None) -> None:
    wrapper._state.record = record


def _clustered(weight: _model.Weight, settings: Settings, placeholder: bool) -> ClusteredWeight:
    if isinstance(settings, _options.GroupedSettings):
        return _grouped.GroupedWeight(weight, settings)
    return ClusteredWeight(weight, settings, placeholder)


def _with_training(call: Any) -> inspect.Signature:
    signature = inspect.signature(call)
    if "training" in signature.parameters:
        return signature
    training = inspect.Parameter("training", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), training], key=lambda p: p.kind)
    return signature.replace(parameters=parameters)


def _symbolic(value: Any) -> Any:
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return value
    if isinstance(value, keras.KerasTensor):
        sparse, ragged = value.sparse, value.ragged
    else:
        sparse, ragged = isinstance(value, tf.SparseTensor), isinstance(value, tf.RaggedTensor)
    return keras.KerasTensor(tuple(value.shape), value.dtype, sparse=sparse, ragged=ragged)
