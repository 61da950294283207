"""What `DynamicEmbedding` and `ClusteredEmbedding` share: arguments, weights and combiners."""

import functools
import weakref
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook._base import arguments
from weightbook._compat import keras_scopes, keras_training, tf_checkpoints, tf_functions
from weightbook.distribute._training.unprepared import check_prepared
from weightbook.embeddings._layers import exclusion, hooks, inputs, padding
from weightbook.embeddings._layers.top_k_result import Found, SplitTopK
from weightbook.embeddings._storage import schema
from weightbook.embeddings._table import hashing, initial_rows, names

_COMBINERS = None, "sum", "mean", "sqrtn"

# The tables that each living graph of the user's own has called.
tables_by_graph: weakref.WeakKeyDictionary[tf.Graph, Any] = weakref.WeakKeyDictionary()


def dtype_name(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    """`one_of` for a type, which may also be TensorFlow's or NumPy's."""
    is_type = isinstance(value, tf.DType | np.dtype | type)
    return arguments.one_of(name, tf.as_dtype(value).name if is_type else value, choices)


def _may_be_made_up() -> bool:
    """Keras knows only the shapes of a subclassed model's inputs, and so calls it on floats.

    It does that to build the model from its config, and for the default signature of an export.
    """
    is_exported = tf_checkpoints.listing_for_export.is_set()
    return is_exported or keras_scopes.is_symbolic_call()


class BaseEmbedding(names.TableLayer, keras.Layer):
    """Looks up ids in a batch of any layout. A subclass defines `_lookup` and `_top_k`."""

    def __init__(
        self,
        output_dim: int,
        combiner: str | None,
        initializer: Any,
        key_dtype: Any,
        padding_id: int | str | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.output_dim = arguments.integer("output_dim", output_dim, 1)
        self.combiner = arguments.one_of("combiner", combiner, _COMBINERS)
        self.initializer = keras.initializers.get(initializer)
        key_dtype = dtype_name("key_dtype", key_dtype, (None, *hashing.KEY_DTYPES))
        self.padding_id, self._key_dtype = padding.parse(padding_id, key_dtype)
        arguments.one_of("The weights' dtype", self.variable_dtype, schema.ROW_DTYPES)
        # Half floats are too coarse for the sums of gradients, and for an optimizer's slots.
        self._working_dtype = "float64" if self.variable_dtype == "float64" else "float32"
        self.initial = initial_rows.from_initializer(
            self.initializer, self.output_dim, self._working_dtype
        )
        hooks.install()

    @property
    def key_dtype(self) -> str | None:
        """The type of the ids, "int64" or "string". It is None until the first ids decide it."""
        return self._key_dtype

    @property
    def input_dtype(self) -> str:
        return self.key_dtype or "int64"

    def _lookup(self, ids: tf.Tensor) -> tf.Tensor:
        """A matrix with the row of each id of a vector."""
        raise NotImplementedError

    def _top_k(self, queries: tf.Tensor, k: Any) -> list[tf.Tensor]:
        """`top_k` for a matrix of queries. `k` may be a tensor."""
        raise NotImplementedError

    @tf.autograph.experimental.do_not_convert
    def top_k(self, queries: Any, k: int, exclude: Any = None) -> tuple[Any, Any]:
        """The keys whose rows have the highest inner products with each query, best first.

        >>> items = wb.embeddings.DynamicEmbedding(2)
        >>> items.assign([10, 20, 30], [[1, 0], [0, 1], [1, 1]])
        >>> scores, keys = items.top_k([[2.0, -1.0]], 2)
        >>> scores.numpy().tolist(), keys.numpy().tolist()
        ([[2.0, 1.0]], [[10, 30]])

        The search is exact, and no gradient flows through it. It can be part of a model.

        Args:
            queries: Floats of the shape `[..., output_dim]`.
            k: The number of keys for each query.
            exclude: Ids that must not be found: a vector for all the queries, or a dense or ragged
                batch with one for each.

        Returns:
            The scores and the keys, each of the shape `[..., k]`. If the table has fewer keys, the
            other scores are minus infinity and the other keys are -1, or empty strings.
        """
        if not isinstance(queries, keras.KerasTensor) and not tf.is_tensor(queries):
            queries = tf.constant(np.asarray(queries, self._working_dtype))
        has_width = len(queries.shape) and queries.shape[-1] in (None, self.output_dim)
        if not (dtype := tf.as_dtype(queries.dtype)).is_floating or not has_width:
            raise ValueError(
                f"queries must be floats of the shape [..., {self.output_dim}], like the rows of "
                f"{self.name}; got {dtype.name} of shape {tuple(queries.shape)}."
            )
        options = {"top_k": arguments.integer("k", k, 1)}
        if exclude is not None:
            options["exclude"] = exclusion.as_batch(exclude, self.key_dtype)
        return SplitTopK(self._working_dtype)(self(queries, **options))

    def _found_dtype(self) -> str:
        """The type of the keys that `top_k` returns."""
        return self.input_dtype

    def _accept_dtype(self, dtype: Any) -> str:
        """Raises unless the layer takes ids of this type. Returns their `key_dtype`."""
        key_dtype = inputs.key_dtype_of(dtype, self.name)
        if self.key_dtype not in (None, key_dtype):
            raise ValueError(
                f"{self.name} has {self.key_dtype} keys, and got {key_dtype}. Convert them, or use "
                "a table for each type."
            )
        return key_dtype

    @tf.autograph.experimental.do_not_convert
    def __call__(self, ids: Any, *args: Any, **kwargs: Any) -> Any:
        # Keras would take a list for many inputs, and convert each id by itself.
        if not isinstance(ids, keras.KerasTensor):
            ids = inputs.as_tensor(ids, self.key_dtype)
        return super().__call__(ids, *args, **kwargs)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        if self.combiner and not len(input_shape):
            raise ValueError(f"{self.name} combines along the last axis, and got a single id.")
        return (*(input_shape[:-1] if self.combiner else input_shape), self.output_dim)

    def compute_output_spec(
        self, ids: Any, weights: Any = None, top_k: int | None = None, exclude: Any = None
    ) -> Any:
        if top_k:
            return keras.KerasTensor((*ids.shape[:-1], top_k), self._found_dtype())
        self._accept_dtype(ids.dtype)
        shape = self.compute_output_shape(ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged and len(shape) > 2)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return padding.mask_of(inputs, self.padding_id, bool(self.combiner))

    @tf.autograph.experimental.do_not_convert
    def call(
        self, ids: Any, weights: Any = None, top_k: int | None = None, exclude: Any = None
    ) -> Any:
        """The row of each id, times its weight. A combiner joins the rows along the last axis.

        Args:
            ids: Integers or strings in a dense, ragged or sparse tensor.
            weights: A number for each id, in a tensor of the same kind and shape.
            top_k: For the method of this name, which passes its queries as `ids`.
            exclude: For the same method.
        """
        check_prepared(self)
        for graph in tf_functions.enclosing_graphs()[-1:]:
            if not keras_training.is_own_step(graph):
                tables_by_graph.setdefault(graph, weakref.WeakSet()).add(self)
        if top_k:
            matrix = tf.ensure_shape(ids, [*ids.shape[:-1], self.output_dim])
            matrix = tf.cast(tf.reshape(matrix, [-1, self.output_dim]), self._working_dtype)
            search = functools.partial(self._top_k, tf.stop_gradient(matrix))
            if exclude is None:
                results = search(top_k)
            else:
                self._accept_dtype(exclude.dtype)
                results = exclusion.search_without(search, top_k, exclude, ids)
            return Found(*(inputs.as_batch(x, ids, drop_last_axis=True) for x in results))

        values = inputs.values_of(ids)
        if values.dtype.is_floating and _may_be_made_up():
            values = inputs.from_floats(values, self.key_dtype, self.name)
        else:
            self._accept_dtype(values.dtype)
        if ids.shape.rank is not None:
            self.compute_output_shape(ids.shape)  # Refuses a single id for a combiner.

        flat = values if values.shape.rank == 1 else tf.reshape(values, [-1])
        rows = inputs.as_batch(self._lookup(flat), values)
        factors = None
        if weights is not None:
            factors = tf.cast(inputs.weight_values(ids, weights, self.name), rows.dtype)[..., None]
            rows *= factors
        elif self.combiner in ("mean", "sqrtn"):
            factors = tf.ones_like(values, rows.dtype)[..., None]
        if self.padding_id is not None:
            is_real = padding.is_real(values, self.padding_id)[..., None]
            rows = tf.where(is_real, rows, 0)
            factors = None if factors is None else tf.where(is_real, factors, 0)

        arrange = functools.partial(inputs.arrange_like, ids, sum_last_axis=bool(self.combiner))
        result = arrange(rows)
        if self.combiner == "mean":
            result = tf.math.divide_no_nan(result, arrange(factors))
        elif self.combiner == "sqrtn":
            squares = arrange(tf.square(factors))
            # An empty bag is divided by 1. The root of 0 would have an infinite gradient.
            result /= tf.sqrt(tf.where(squares > 0, squares, tf.ones_like(squares)))
        return tf.cast(result, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "output_dim": self.output_dim,
            "combiner": self.combiner,
            "initializer": keras.initializers.serialize(self.initializer),
            "key_dtype": self.key_dtype,
            **({} if self.padding_id is None else {"padding_id": self.padding_id}),
        }
