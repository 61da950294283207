"""A MovieLens ranker with string keys and bags of genres, in a custom training loop.

    python examples/movielens_loop.py
    weightbook launch -n 2 examples/movielens_loop.py

It trains, resumes from its checkpoint with other shards, and exports 4-bit tables.
"""

import functools

import _movielens
import keras
import tensorflow as tf

import weightbook as wb


class Ranker(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.users, self.titles = table(16, name="user"), table(16, name="title")
        self.genres = table(8, name="genres", combiner="mean")
        self.hidden, self.score = keras.layers.Dense(32, "relu"), keras.layers.Dense(1)

    def call(self, x):
        genres = self.genres(tf.strings.split(x["genres"], "|"))
        rows = tf.concat([self.users(x["user"]), self.titles(x["title"]), genres], 1)
        return 3.5 + self.score(self.hidden(rows))


def make(table, wrap=wb.embeddings.DynamicEmbeddingOptimizer):
    model = Ranker(table)
    model.compile(wrap(keras.optimizers.Adam(1e-3)))
    return model


def train(model, batches, epochs):
    strategy = model.distribute_strategy

    def on_replica(x, ratings):
        share = slice(wb.distribute.rank(), None, wb.distribute.size())
        with tf.GradientTape() as tape:
            errors = model({name: values[share] for name, values in x.items()}) - ratings[share]
            # The replicas' gradients are summed, so each divides by the whole batch.
            loss = tf.reduce_sum(errors**2) / tf.cast(len(ratings), "float32")
        variables = model.trainable_variables
        model.optimizer.apply(tape.gradient(loss, variables), variables)

    step = tf.function(
        lambda x, ratings: strategy.run(on_replica, (x, ratings)),
        input_signature=batches.element_spec,
    )
    for x, ratings in batches.repeat(epochs):
        step(x, ratings)


def main():
    arguments = _movielens.arguments(__doc__.splitlines()[0], "movielens-loop")
    strategy, folder = wb.distribute.init(), arguments.output / "checkpoints"
    batches, test = _movielens.load(arguments.ratings)

    with strategy.scope():
        model = make(functools.partial(wb.embeddings.DynamicEmbedding, shards=3))
    train(model, batches, arguments.epochs // 2)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, max_to_keep=2).save()

    # This could be another run, on any number of workers. Its first step builds the model.
    with strategy.scope():
        model = make(functools.partial(wb.embeddings.DynamicEmbedding, shards=2))
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(folder))
    train(model, batches, arguments.epochs - arguments.epochs // 2)
    _movielens.export(model, arguments.output / "served", test)


if __name__ == "__main__":
    main()
