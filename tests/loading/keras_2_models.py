"""Saves models with tf-keras in each of its formats, beside their inputs and outputs.

It runs in a process of its own, since tfmot turns `tf.keras` into Keras 2.

Usage: keras_2_models.py DIRECTORY [NAME...]
"""

import pathlib
import re
import sys

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras as keras
from tf_keras import layers

RANDOM = np.random.default_rng(0)
ALL_FORMATS = "h5", "keras", "saved"
MODELS = {}


def saved_as(*formats):
    """Lists a function that gives a model and its inputs. Those are None if it is to be refused."""
    return lambda make: MODELS.setdefault(make.__name__, (make, formats))[0]


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def chain(x, *stack):
    for layer in stack:
        x = layer(x)
    return x


@saved_as(*ALL_FORMATS)
def convolutions():
    stack = [
        layers.Rescaling([0.5, 1.0, 2.0], 0.1, input_shape=(9, 9, 3)),
        layers.RandomFlip(),
        layers.RandomCrop(7, 7),
        layers.Conv2D(8, 3, padding="same", kernel_regularizer="l2", activation="hard_sigmoid"),
        layers.BatchNormalization(),
        layers.LeakyReLU(0.1),
        layers.ZeroPadding2D(((0, 1), (0, 1))),
        layers.DepthwiseConv2D(3, 2, depth_multiplier=2, activation="swish"),
        layers.ReLU(6.0),
        layers.SeparableConv2D(8, 2, padding="same", kernel_constraint="max_norm"),
        layers.PReLU(shared_axes=[1, 2]),
        layers.Conv2DTranspose(8, 3, 2, padding="same", output_padding=0),
        layers.Conv2D(8, 3, groups=2, padding="same", activity_regularizer="l1"),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.AveragePooling2D(3, padding="same"),
        layers.SpatialDropout2D(0.5),
        layers.LayerNormalization(axis=[1, 2, 3]),
        layers.Resizing(4, 6, crop_to_aspect_ratio=True),
        layers.GroupNormalization(2),
        layers.Reshape((-1, 8)),
        layers.Conv1D(6, 3, padding="causal", dilation_rate=2),
        layers.ThresholdedReLU(0.1),
        layers.Flatten(),
        layers.Dense(5, keras.layers.LeakyReLU(0.2), name="head/logits"),
        layers.Softmax(),
    ]
    return keras.Sequential(stack), normal(4, 9, 9, 3)


@saved_as(*ALL_FORMATS)
def recurrent():
    ids = keras.Input((6,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True, input_length=6)(ids)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    x = layers.TimeDistributed(layers.Dense(6))(x)
    y, *state = layers.LSTM(5, return_sequences=True, return_state=True)(x)
    old = {"recurrent_activation": "hard_sigmoid", "return_sequences": True}
    y = layers.LSTM(5, **old)(y, initial_state=state)
    y = layers.GRU(4, reset_after=False, go_backwards=True, **old)(y)
    stacked = layers.RNN([layers.GRUCell(3), layers.SimpleRNNCell(2)])(x)
    pooled = layers.GlobalAveragePooling1D()(x)
    x = np.array([[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 9], [0, 0, 3, 19, 0, 2]], "int32")
    return keras.Model(ids, [y, stacked, pooled]), x


@saved_as("h5")
def time_major():
    inputs = keras.Input((3, 4))
    options = {"time_major": True, "return_sequences": True}
    x, state = layers.GRU(5, return_state=True, **options)(inputs)
    x = layers.Bidirectional(layers.LSTM(2, **options))(x)
    return keras.Model(inputs, [x, state, layers.LSTM(2, time_major=True)(x)]), normal(5, 3, 4)


@saved_as(*ALL_FORMATS)
def attention():
    ids, memory = keras.Input((5,), dtype="int32", name="ids"), keras.Input((3, 8), name="memory")
    x = layers.Embedding(20, 8, mask_zero=True)(ids)
    attended = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    y, scores = layers.MultiHeadAttention(2, 4, 3)(x, value=memory, return_attention_scores=True)
    z = layers.Attention(use_scale=True)([y, memory])
    z = layers.AdditiveAttention()([z, x])
    z = layers.EinsumDense("abc,cd->abd", (None, 4), "gelu", "d")(z)
    model = keras.Model({"memory": memory, "ids": ids}, {"z": z, "scores": scores})
    return model, {"ids": np.array([[1, 2, 3, 0, 0], [4] * 5], "int32"), "memory": normal(2, 3, 8)}


@saved_as("h5")
def masks():
    ids, letters = keras.Input((4,), dtype="int32"), keras.Input((4, 3), dtype="int32")
    words = layers.Embedding(9, 4, mask_zero=True)(ids)
    spelled = layers.TimeDistributed(layers.Embedding(9, 4, mask_zero=True))(letters)
    spelled = layers.TimeDistributed(layers.GRU(4))(spelled)
    other = layers.Embedding(9, 4, mask_zero=True)(letters[:, :, 0])
    places = layers.Embedding(4, 4)(tf.range(tf.shape(ids)[1]))[None]
    merges = layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum
    merged = [merge()([words, other]) for merge in (*merges, layers.Minimum, layers.Concatenate)]
    merged += [layers.Add()([words, places]), layers.Concatenate(1)([words, other]), words + 1]
    merged += [layers.Concatenate()([words, spelled]), layers.Rescaling(2.0)(words)]
    merged += [layers.MultiHeadAttention(1, 2, dropout=p)(words, other) for p in (0, 0.1)]
    merged += [layers.Attention()([words, other]), layers.Add()([words, words])]
    merged += [layers.Softmax()(spelled, mask=letters[:, :, 0, None] > 0)]
    merged += [keras.Sequential([layers.Masking(), layers.Dense(2)])(tf.cast(letters, "float32"))]
    last = layers.SimpleRNN(2)
    outputs = merged + [last(each) for each in merged if each.shape[-1] == 4]
    outputs += [layers.SimpleRNN(2)(each) for each in merged if each.shape[-1] != 4]
    x = [np.array([[1, 2, 0, 0], [3, 4, 5, 0]], "int32"), RANDOM.integers(3, size=(2, 4, 3))]
    x[1][0, :, 0], x[1][1, :, 0] = 0, [1, 0, 2, 2]
    return keras.Model([ids, letters], outputs), [x[0], x[1].astype("int32")]


@saved_as(*ALL_FORMATS)
def operations():
    inputs = keras.Input((4, 6))
    x = layers.Dense(6)(inputs)
    x = 1.0 - tf.nn.relu6(x + 3) * (1 / 6) * x / np.arange(1, 7, dtype="float32")
    first, second = tf.split(x, 2, axis=-1)
    x = tf.concat([first**2, -second, tf.where(first > 0.5, second, 0.0)], axis=1)
    x = tf.reshape(x[:, 1:, ::-1], (tf.shape(x)[0], 11 * tf.shape(x)[2]))
    y = tf.matmul(x[:, :, None], x[:, tf.newaxis, :3])
    y = tf.reduce_mean(tf.transpose(y, [0, 2, 1]), axis=[1], keepdims=True)[:, 0]
    y = tf.pad(tf.clip_by_value(y, -1, 1), [[0, 0], [1, 2]])
    y = keras.activations.hard_sigmoid(layers.Dense(3)(tf.nn.l2_normalize(y, axis=-1)))
    return keras.Model(inputs, [y, tf.cast(tf.argmax(x, 1), tf.float32)]), normal(3, 4, 6)


@saved_as(*ALL_FORMATS)
def nested():
    shared, inner = layers.Dense(6, name="shared"), keras.Input((6,))
    frozen = layers.Dense(6, trainable=False)
    stack = frozen, layers.BatchNormalization(), layers.Dense(6)
    tower = keras.Model(inner, chain(inner, *stack), name="tower")
    head = keras.Sequential([layers.BatchNormalization(), layers.Dense(6)], name="head")
    base = keras.Sequential([layers.BatchNormalization(input_shape=(6,)), layers.Dense(6)], "base")
    base.trainable = False
    a, b = keras.Input((6,), name="a"), keras.Input((2, 6), name="b")
    x = tower(shared(layers.Dense(6)(shared(a))))
    each = keras.Sequential([layers.Dense(3), layers.BatchNormalization()])
    y = chain(b, layers.TimeDistributed(each), layers.Flatten(), head)
    outputs = [layers.Dot(1, normalize=True)([x, tower(y)]), base(y, training=False)]
    return keras.Model([a, b], outputs), [normal(3, 6), normal(3, 2, 6)]


@saved_as("h5", "keras")
def shared_with_a_nested_model():
    shared, inner, outer = layers.Dense(6, name="shared"), keras.Input((6,)), keras.Input((6,))
    tower = keras.Model(inner, chain(inner, layers.Dense(6), shared, layers.Dense(6)))
    return keras.Model(outer, chain(outer, shared, tower, layers.Dense(2))), normal(3, 6)


@saved_as(*ALL_FORMATS)
def built_by_its_first_call():
    normalization, x = layers.Normalization(), 3 * normal(9, 4) + 1
    normalization.adapt(x)
    return keras.Sequential([normalization, layers.Dense(8), layers.Dense(2)]), x


@saved_as("keras", "saved")
def lookups():
    x = {
        "text": np.array([["The cat sat."], ["a dog, a café"], ["unseen"]], object),
        "color": np.array([["red"], ["blue"], ["green"]], object),
        "code": np.array([[7], [1000], [5]]),
        "size": normal(3, 1),
    }
    inputs = {k: keras.Input((1,), dtype=tf.as_dtype(v.dtype), name=k) for k, v in x.items()}

    def adapted(layer, key):
        layer.adapt(tf.constant(x[key][:2]))
        return layer(inputs[key])

    words = adapted(layers.TextVectorization(output_sequence_length=5), "text")
    given = layers.StringLookup(vocabulary=["blue", "green"], output_mode="multi_hot")
    bins = layers.Discretization(num_bins=4, output_mode="one_hot")
    bins.adapt(normal(200, 1))
    features = [
        chain(words, layers.Embedding(12, 4, mask_zero=True), layers.GlobalAveragePooling1D()),
        adapted(layers.TextVectorization(output_mode="tf_idf", ngrams=2), "text"),
        adapted(layers.StringLookup(output_mode="one_hot"), "color"),
        given(inputs["color"]),
        layers.CategoryEncoding(3)(adapted(layers.IntegerLookup(), "code")),
        layers.Hashing(5, output_mode="one_hot")(inputs["color"]),
        layers.Discretization([0.0, 0.5], output_mode="one_hot")(inputs["size"]),
        adapted(layers.Normalization(axis=None), "size"),
        bins(inputs["size"]),
    ]
    return keras.Model(inputs, layers.Dense(3)(layers.Concatenate()(features))), x


@saved_as(*ALL_FORMATS)
def mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    inputs = keras.Input((6,))
    x = chain(inputs, layers.Dense(8), layers.BatchNormalization())
    model = keras.Model(inputs, layers.Dense(3, dtype="float32")(x * 0.5 + 1))
    keras.mixed_precision.set_global_policy("float32")
    return model, normal(3, 6)


@saved_as("h5")
def mobile_net_v3():
    model = keras.applications.MobileNetV3Small((32, 32, 3), 0.5, include_top=False, weights=None)
    return model, 100 * normal(2, 32, 32, 3)


def small():
    return keras.Sequential([layers.Dense(30, input_shape=(8,), name="hidden"), layers.Dense(3)])


@saved_as(*ALL_FORMATS)
def stripped():
    pruning, clustering = tfmot.sparsity.keras, tfmot.clustering.keras
    model = pruning.strip_pruning(pruning.prune_low_magnitude(small()))
    return clustering.strip_clustering(clustering.cluster_weights(model, 4)), normal(3, 8)


class Scaled(layers.Layer):
    """Its frozen weight comes first here, and last in a file."""

    def build(self, shape):
        self.shift = self.add_weight("offset", shape[-1:], trainable=False)
        self.scale = self.add_weight("factor", shape[-1:])
        self.inner = keras.Sequential([layers.Dense(4), layers.Dense(4)])
        self.heads = [layers.Dense(4), layers.Dense(4)]

    def call(self, x):
        x = self.inner(x * self.scale + self.shift)
        return self.heads[0](x) - self.heads[1](x)


def doubled(x):
    return 2 * x


@saved_as(*ALL_FORMATS)
def custom():
    stack = [Scaled(input_shape=(4,), name="scaled"), layers.Dense(3, doubled)]
    stack.append(layers.Lambda(lambda x: x + 1, name="lambda"))
    return keras.Sequential(stack), normal(3, 4)


@saved_as("keras", "saved")
def subclassed():
    class Mine(keras.Model):
        def __init__(self):
            super().__init__(name="mine")
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    return Mine(), None


@saved_as("h5", "keras")
def pruned():
    return tfmot.sparsity.keras.prune_low_magnitude(small()), None


@saved_as("saved")
def clustered():
    return tfmot.clustering.keras.cluster_weights(small(), 4), None


@saved_as("h5")
def quantized():
    return tfmot.quantization.keras.quantize_model(small()), None


def save(name, model, x, formats, directory, traces=False):
    if x is None:
        model(normal(1, 8))
    else:
        tensors = tf.nest.map_structure(tf.constant, x)
        model(tensors)
        for weight in model.weights:
            # Weights that start alike, as zeros or ones, would hide a mix-up.
            if re.search("bias|gamma|beta|moving|alpha|scale", getattr(weight, "name", "")):
                weight.assign_add(RANDOM.uniform(0, 0.1, weight.shape))
        y = model(tensors, training=False)
        arrays = {f"x{i}": each for i, each in enumerate(tf.nest.flatten(x))}
        arrays = {k: v.astype(str) if v.dtype == object else v for k, v in arrays.items()}
        arrays |= {f"y{i}": each for i, each in enumerate(tf.nest.flatten(y))}
        np.savez(directory / f"{name}.npz", **arrays)
    for kind in formats:
        options = {"save_traces": traces} if kind == "saved" else {}
        model.save(str(directory / f"{name}.{kind}"), **options)


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        keras.utils.set_random_seed(0)
        make, formats = MODELS[name]
        # Keras 2 traces each layer by default, which takes seconds and changes nothing we read.
        save(name, *make(), formats, pathlib.Path(sys.argv[1]), traces=name == "stripped")
