"""The models that every promise is tested on."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

register = keras.saving.register_keras_serializable("tests")
BATCH = 12


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    builder: Callable
    inputs: Callable
    keys: tuple[str, ...]
    """The weights that are clustered by default."""
    stock: bool = True
    """Whether Keras alone can load it."""

    def build(self):
        """A built model with no weight left at zero, and a batch for it."""
        keras.utils.set_random_seed(0)
        rng = np.random.default_rng(0)
        model, x = self.builder(), self.inputs(rng)
        model(x)
        for variable in model.trainable_weights:
            noise = rng.normal(0, 0.05, variable.shape).astype(variable.dtype)
            variable.assign_add(noise)
        return model, x


def floats(*shape):
    return lambda rng: rng.normal(size=(BATCH, *shape)).astype("float32")


def tokens(rng):
    ids = rng.integers(1, 20, (BATCH, 5)).astype("int32")
    ids[::2, 3:] = 0
    return ids


def mlp():
    hidden = layers.Dense(16, "relu", name="hidden")
    return keras.Sequential([keras.Input((6,)), hidden, layers.Dense(3, name="out")], name="mlp")


def convolutional():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(6, 3, use_bias=False, name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.DepthwiseConv2D(2, depth_multiplier=2, name="depthwise"),
            layers.SeparableConv2D(5, 2, name="separable"),
            layers.Conv2DTranspose(4, 2, name="up"),
            layers.PReLU(name="prelu"),
            layers.GlobalAveragePooling2D(),
        ]
    )


def two_heads():
    left, right = keras.Input((6,), name="left"), keras.Input((6,), name="right")
    shared = layers.Dense(8, "tanh", name="shared")
    both = shared(left) * 2 + ops.sin(shared(right))
    outputs = {"a": layers.Dense(4, name="a")(both), "b": layers.Dense(1, name="b")(both)}
    return keras.Model({"left": left, "right": right}, outputs)


def nested():
    def block(name):
        x = keras.Input((6,))
        inner = keras.Sequential([layers.Dense(6, "tanh", name="proj")], name="inner")
        return keras.Model(x, inner(x) + x, name=name)

    return keras.Sequential([keras.Input((6,)), block("first"), block("second")])


def recurrent():
    ids = keras.Input((None,), dtype="int32")
    x = layers.Embedding(20, 6, mask_zero=True, name="embed")(ids)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="both")(x)
    cells = [layers.GRUCell(4), layers.SimpleRNNCell(5)]
    return keras.Model(ids, layers.RNN(cells, name="stack")(x))


def attention():
    ids = keras.Input((5,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True, name="embed")(ids)
    x = layers.MultiHeadAttention(2, 3, name="mha")(x, x, use_causal_mask=True) + x
    x = layers.LayerNormalization(name="norm")(x)
    x = layers.EinsumDense("abc,cde->abde", (5, 2, 3), bias_axes="de", name="einsum")(x)
    return keras.Model(ids, x)


@register
class Bilinear(layers.Layer):
    def build(self, input_shape):
        self.left = self.add_weight(shape=(input_shape[-1], 7))
        self.right = self.add_weight(shape=(input_shape[-1], 7))
        self.offset = self.add_weight(shape=(7,), initializer="zeros")

    def call(self, x):
        return tf.matmul(x, self.left) * (x @ self.right) + self.offset


@register
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [layers.Dense(6, "tanh"), Bilinear()]
        self.head = keras.Sequential([layers.Dense(5, "tanh"), layers.Dense(3)])
        self.finish = lambda x: self.head(x)

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.finish(x)


@register
class Tied(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embed, self.mix = layers.Embedding(20, 6), layers.Dense(6, "tanh")

    def call(self, ids):
        return ops.matmul(self.mix(self.embed(ids)), ops.transpose(self.embed.embeddings))


@register
class Traced(layers.Layer):
    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(6, 6), name="kernel")

    @tf.function
    def repeat(self, x):
        def body(x):
            return [tf.tanh(x @ self.kernel)]

        return tf.while_loop(lambda _: True, body, [x], maximum_iterations=2)[0]

    def call(self, x):
        return self.repeat(x)


def traced():
    return keras.Sequential([keras.Input((6,)), Traced(name="traced")])


def _cell(path):
    return f"{path}/kernel", f"{path}/recurrent_kernel"


CASES = (
    Case("mlp", mlp, floats(6), ("hidden/kernel", "out/kernel")),
    Case(
        "convolutional",
        convolutional,
        floats(8, 8, 3),
        ("conv/kernel", "separable/pointwise_kernel", "up/kernel"),
    ),
    Case(
        "two_heads",
        two_heads,
        lambda rng: {"left": floats(6)(rng), "right": floats(6)(rng)},
        ("shared/kernel", "a/kernel", "b/kernel"),
    ),
    Case("nested", nested, floats(6), ("first/inner/proj/kernel", "second/inner/proj/kernel")),
    Case(
        "recurrent",
        recurrent,
        tokens,
        (
            "embed/embeddings",
            *_cell("both/forward_layer/cell"),
            *_cell("both/backward_layer/cell"),
            *_cell("stack/cell/cells/0"),
            *_cell("stack/cell/cells/1"),
        ),
    ),
    Case(
        "attention",
        attention,
        tokens,
        (
            "embed/embeddings",
            *(f"mha/{part}_dense/kernel" for part in ("query", "key", "value", "output")),
            "einsum/kernel",
        ),
    ),
    Case(
        "subclassed",
        Subclassed,
        floats(6),
        (
            *("blocks/0/kernel", "blocks/1/left", "blocks/1/right"),
            *("head/dense/kernel", "head/dense_1/kernel"),
        ),
        stock=False,
    ),
    Case("tied", Tied, tokens, ("embed/embeddings", "mix/kernel"), stock=False),
    Case("traced", traced, floats(6), ("traced/kernel",), stock=False),
)
NAMED = tuple((case.name, case) for case in CASES)
BY_NAME = dict(NAMED)


def targets(model, x):
    """Something for the model to learn."""
    rng = np.random.default_rng(1)
    return keras.tree.map_structure(lambda y: rng.normal(size=y.shape).astype("float32"), model(x))


def compiled(model, x, optimizer=None, **kwargs):
    loss = keras.tree.map_structure(lambda _: "mse", model(x))
    model.compile(optimizer or keras.optimizers.Adam(1e-2), loss, **kwargs)
    return model
