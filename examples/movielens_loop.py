"""Trains a MovieLens model with string keys and lists of genres, in a custom training loop.

    python examples/movielens_loop.py
    weightbook launch -n 2 examples/movielens_loop.py

It saves its tables in 3 shards and restores them into 2, and exports them at 4 bits a value.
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
        # Every replica is given the whole batch, and takes its own part of it.
        share = slice(wb.distribute.rank(), None, wb.distribute.size())
        with tf.GradientTape() as tape:
            errors = model({name: values[share] for name, values in x.items()}) - ratings[share]
            # The replicas' gradients are summed, so each divides by the whole batch's size.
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

    # Resume from the checkpoint. This could be a later run, with another number of workers.
    # The weights are restored when the first training step builds the model.
    with strategy.scope():
        model = make(functools.partial(wb.embeddings.DynamicEmbedding, shards=2))
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(folder))
    train(model, batches, arguments.epochs - arguments.epochs // 2)
    _movielens.export(model, arguments.output / "served", test)


if __name__ == "__main__":
    main()
