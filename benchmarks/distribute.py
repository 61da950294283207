"""Times the collectives against TensorFlow's raw op, and the evaluator against `evaluate`."""

import itertools
import tempfile

import _common
import _models
import _processes
import _timing
from _common import size


def compare(ours, theirs, rounds, before=lambda: None):
    """The cells of a row: the time of each function, and their ratio."""

    def timed(function):
        before()
        return 1e3 * _timing.seconds(function)

    ours(), theirs()  # The first calls trace, and are not timed.
    contenders = {"ours": lambda: timed(ours), "theirs": lambda: timed(theirs)}
    times = _timing.take_turns(contenders, rounds).values()
    return *(f"{_timing.median(own):.1f} ms" for own in times), _timing.ratio(*times, ".3f")


def collectives(rounds):
    import tensorflow as tf

    from weightbook import distribute

    strategy = distribute.init()
    large = tf.random.normal([size(2**24, tiny=2**18)])
    small = [tf.random.normal([16, 16]) for _ in range(size(200, tiny=3))]
    keys, rows = itertools.count(1), []

    def raw_op(x, key):
        return tf.raw_ops.CollectiveReduceV2(
            input=x,
            group_size=strategy.num_replicas_in_sync,
            group_key=999,
            instance_key=key,
            ordering_token=[],
            merge_op="Add",
            final_op="Div",
        )

    def one_by_one(tensors):
        return [distribute.allreduce(x) for x in tensors]

    for mode, wrap in ("eager", lambda f: f), ("tf.function", tf.function):
        one, raw, grouped, many = map(
            wrap, (distribute.allreduce, raw_op, distribute.grouped_allreduce, one_by_one)
        )
        jobs = {
            f"allreduce of {4 * len(large) >> 20} MB / the raw op": (
                lambda f=one: f(large),
                lambda f=raw: f(large, tf.constant(next(keys))),
            ),
            f"{len(small)} tensors, grouped / one by one": (
                lambda f=grouped: f(small),
                lambda f=many: f(small),
            ),
        }
        for name, pair in jobs.items():
            rows.append([f"{name}, {mode}", *compare(*pair, rounds, distribute.barrier)])
    return rows if distribute.rank() == 0 else None


def evaluator(rounds, width, batches):
    import keras
    import tensorflow as tf

    from weightbook import distribute

    model = _models.mlp(keras, width)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    batch = _models.random_examples(model, 128)
    data, steps = tf.data.Dataset.from_tensors(batch).repeat(batches), itertools.count()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours = distribute.CheckpointedEvaluator(data, ["accuracy"], folder)
        return compare(
            lambda: ours.evaluate(model, next(steps)),
            lambda: model.evaluate(data, verbose=0),
            rounds,
        )


def main():
    parser = _common.parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=size(20, tiny=2))
    arguments = parser.parse_args()

    _common.print_machine()
    _common.print_header("", "first", "second", "ratio")
    for row in _processes.on_workers(arguments.workers, collectives, arguments.rounds):
        _common.print_row(*row)
    for width, batches in size([(64, 1000), (2048, 200)], tiny=[(8, 3)]):
        row = _processes.in_process(evaluator, arguments.rounds // 2, width, batches)
        _common.print_row(f"evaluator / `evaluate`, {batches} batches, width {width}", *row)


if __name__ == "__main__":
    main()
