"""Trains a ranker with several tables, and keeps a serving process up to date with deltas.

    weightbook launch -n 2 examples/online_ranker.py train &
    python examples/online_ranker.py serve

The clicks are made up, and each day half of the items are new. The server holds its tables at 4
bits a value. It scores each day's clicks before and after it has taken that day's delta.
"""

import argparse
import pathlib
import time
import warnings

import keras
import numpy as np
import tensorflow as tf

import weightbook as wb

FEATURES = "user", "item", "shop", "hour"
USERS, ITEMS_ON_SALE, BATCH = 300, 200, 512


def clicks(day, count, seed):
    """A user clicks on the items of their own kind. Ids are large numbers, as in a real log."""
    rng = np.random.default_rng([day, seed])
    user = rng.integers(USERS, size=count)
    item = rng.integers(ITEMS_ON_SALE, size=count) + day * ITEMS_ON_SALE // 2
    ids = user, item, item // 7, rng.integers(24, size=count)
    x = {name: values * 1_000_003 for name, values in zip(FEATURES, ids, strict=True)}
    return x, np.float32(user % 3 == item % 3)


def make_model():
    ids = {name: keras.Input((), dtype="int64", name=f"{name}_id") for name in FEATURES}
    rows = {}
    for seed, name in enumerate(FEATURES):
        initializer = keras.initializers.RandomNormal(stddev=0.1, seed=seed)
        table = wb.embeddings.DynamicEmbedding(8, initializer=initializer, max_age=50, name=name)
        rows[name] = table(ids[name])
    match = keras.layers.Dot(1)([rows["user"], rows["item"]])
    context = keras.layers.Dense(1)(keras.layers.Concatenate()([rows["shop"], rows["hour"]]))
    return keras.Model(ids, match + context)


def train(folder, days):
    with wb.distribute.init().scope():
        model = wb.distribute.prepare(make_model())
        optimizer = wb.embeddings.DynamicEmbeddingOptimizer(keras.optimizers.Adam(0.05))
        model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    for day in range(days):
        data = tf.data.Dataset.from_tensor_slices(clicks(day, 60 * BATCH, seed=0)).batch(BATCH)
        model.fit(data, shuffle=False, verbose=0)
        wb.embeddings.save_delta(model, folder / f"{day}.delta")  # Only the first is everything.


def serve(folder, days):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is empty")  # The first delta will fill it.
        model = wb.embeddings.cluster_table(make_model(), bits=4)
    rank = tf.function(model)  # Other threads could go on calling this during an update.
    for day in range(days):
        x, clicked = clicks(day, 2000, seed=1)
        before = np.mean((rank(x)[:, 0] > 0).numpy() == clicked)
        while not (path := folder / f"{day}.delta").exists():  # A delta appears whole.
            time.sleep(0.1)
        wb.embeddings.apply_delta(model, path)
        after = np.mean((rank(x)[:, 0] > 0).numpy() == clicked)
        items = model.get_layer("item")
        print(f"Day {day}: accuracy {before:.2f} before, {after:.2f} after, {items.size()} items")

    _, best = items.top_k(model.get_layer("user")([0]), 5)
    print("The best items for user 0:", *(best[0].numpy() // 1_000_003))


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("role", choices=["train", "serve"])
parser.add_argument("--days", type=int, default=3)
parser.add_argument("--deltas", type=pathlib.Path, default="deltas", help="a shared, empty folder")
arguments = parser.parse_args()
{"train": train, "serve": serve}[arguments.role](arguments.deltas, arguments.days)
