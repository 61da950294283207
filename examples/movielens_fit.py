"""Trains a matrix factorisation on MovieLens with `fit`, resumes it, and exports it.

    python examples/movielens_fit.py
    weightbook launch -n 2 examples/movielens_fit.py

It saves its tables in 4 shards and restores them into 6, and exports them at 4 bits a value.
"""

import functools

import _movielens
import keras
import tensorflow as tf

import weightbook as wb


class Factorisation(keras.Model):
    """Predicts a rating from a user's and a movie's embeddings, whose last values are biases."""

    def __init__(self, table):
        super().__init__()
        self.users, self.movies = table(32, name="user"), table(32, name="movie")

    def call(self, x):
        user, movie = self.users(x["user"]), self.movies(x["movie"])
        self.add_loss(0.05 * tf.reduce_mean(tf.reduce_sum(user**2 + movie**2, 1)))
        taste = tf.reduce_sum(user[:, :-1] * movie[:, :-1], 1, keepdims=True)
        return 3.5 + taste + user[:, -1:] + movie[:, -1:]


def make(table, wrap=wb.embeddings.DynamicEmbeddingOptimizer):
    model = Factorisation(table)
    model.compile(wrap(keras.optimizers.Adagrad(0.1, initial_accumulator_value=1e-4)), "mse")
    return model


def train(model, batches, epochs):
    verbose = 2 * (wb.distribute.rank() == 0)
    wb.distribute.prepare(model).fit(batches, epochs=epochs, shuffle=False, verbose=verbose)


def main():
    arguments = _movielens.arguments(__doc__.splitlines()[0], "movielens-fit")
    strategy, folder = wb.distribute.init(), arguments.output / "checkpoints"
    batches, test = _movielens.load(arguments.ratings)

    with strategy.scope():
        model = make(functools.partial(wb.embeddings.DynamicEmbedding, shards=4))
    train(model, batches, arguments.epochs // 2)
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, max_to_keep=2).save()

    # Resume from the checkpoint. This could be a later run, with another number of workers.
    with strategy.scope():
        model = make(functools.partial(wb.embeddings.DynamicEmbedding, shards=6))
    tf.train.Checkpoint(model=model).restore(tf.train.latest_checkpoint(folder))
    train(model, batches, arguments.epochs - arguments.epochs // 2)
    _movielens.export(model, arguments.output / "served", test)


if __name__ == "__main__":
    main()
