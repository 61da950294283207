"""The test RMSE of the two MovieLens examples, beside the same models on keras.layers.Embedding.

python benchmarks/movielens.py
"""

import importlib
import pathlib
import statistics
import sys

import _common
import _processes
from _common import size


def measure(name):
    import keras
    import tensorflow as tf

    import weightbook as wb

    sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
    example, data = importlib.import_module(name), importlib.import_module("_movielens")
    batches, test = data.load(size(None, tiny=1000))

    class Ordinary(keras.Layer):
        """An Embedding behind a vocabulary of the training data's keys."""

        def __init__(self, width, name, combiner=None):
            super().__init__()
            keys = tf.concat([x[name] for x, _ in batches], 0)
            keys = tf.strings.split(keys, "|").flat_values if combiner else keys
            kind = (
                keras.layers.StringLookup if keys.dtype == tf.string else keras.layers.IntegerLookup
            )
            self.lookup, self.combiner = kind(vocabulary=tf.unique(keys).y), combiner
            self.embedding = keras.layers.Embedding(self.lookup.vocabulary_size(), width)
            self.embedding.build(None)

        def call(self, ids):
            if not self.combiner:
                return self.embedding(self.lookup(ids))
            return tf.reduce_mean(ids.with_values(self.embedding(self.lookup(ids.values))), 1)

    results = []
    for seed in range(size(3, tiny=1)):

        def dynamic(width, seed=seed, **options):
            initializer = keras.initializers.RandomUniform(seed=100 * seed + len(options["name"]))
            return wb.embeddings.DynamicEmbedding(width, initializer=initializer, **options)

        models = example.make(Ordinary, wrap=lambda optimizer: optimizer), example.make(dynamic)
        for model in models:
            keras.utils.set_random_seed(seed)
            example.train(model, batches, size(6, tiny=1))
        frozen = wb.embeddings.cluster_table(models[1], bits=4)
        results.append([data.rmse(model, test) for model in (*models, frozen)])
    return [statistics.mean(column) for column in zip(*results, strict=True)]


def main():
    _common.parser(__doc__.splitlines()[0]).parse_args()
    _common.print_machine()
    _common.print_header("Example", "keras.layers.Embedding", "DynamicEmbedding", "At 4 bits")
    for name in "movielens_fit", "movielens_loop":
        ordinary, dynamic, frozen = _processes.in_process(measure, name)
        cells = (f"{b:.4f} ({b / a - 1:+.2%})" for a, b in ((ordinary, dynamic), (dynamic, frozen)))
        _common.print_row(name, f"{ordinary:.4f}", *cells)


if __name__ == "__main__":
    main()
