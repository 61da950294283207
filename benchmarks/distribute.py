"""Times the collectives against TensorFlow's raw op, and the evaluator against `evaluate`."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import _common


def ratios(ours, theirs, rounds, before=lambda: None):
    """Times two functions in turn. Returns each one's median time, and the rounds' ratios."""

    def timed(function):
        before()
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e3

    ours(), theirs()  # The first calls trace, and are not timed.
    # Each goes first in half of the rounds, so that the order favours neither.
    pairs = [
        [timed(f) for f in (ours, theirs)[::order]][::order]
        for order in itertools.islice(itertools.cycle([1, -1]), rounds)
    ]
    times = (f"{statistics.median(column):.1f} ms" for column in zip(*pairs, strict=True))
    return *times, _common.median_and_range((a / b for a, b in pairs), ".3f")


def collectives(rounds):
    import tensorflow as tf

    from weightbook import distribute

    strategy = distribute.init()
    large = tf.random.normal([2**24])
    small = [tf.random.normal([16, 16]) for _ in range(200)]
    keys = itertools.count(1)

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
            "allreduce of 64 MB / the raw op": (
                lambda f=one: f(large),
                lambda f=raw: f(large, tf.constant(next(keys))),
            ),
            "200 tensors, grouped / one by one": (
                lambda f=grouped: f(small),
                lambda f=many: f(small),
            ),
        }
        for name, pair in jobs.items():
            row = ratios(*pair, rounds, distribute.barrier)
            if distribute.rank() == 0:
                _common.print_row(f"{name}, {mode}", *row)


def evaluator(rounds, width, batches):
    import keras
    import numpy as np
    import tensorflow as tf

    from weightbook import distribute

    model, rng = _common.mlp(keras, width), np.random.default_rng(0)
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    batch = rng.random((128, 784), "float32"), rng.integers(10, size=128)
    data, steps = tf.data.Dataset.from_tensors(batch).repeat(batches), itertools.count()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        ours = distribute.CheckpointedEvaluator(data, ["accuracy"], folder)
        return ratios(
            lambda: ours.evaluate(model, next(steps)),
            lambda: model.evaluate(data, verbose=0),
            rounds,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    if "TF_CONFIG" in os.environ:  # This process is one of the workers that are launched below.
        return collectives(arguments.rounds)

    _common.print_machine()
    _common.print_header("", "first", "second", "ratio")
    launch = sys.executable, "-m", "_weightbook_main", "launch", f"-n{arguments.workers}"
    result = subprocess.run([*launch, *sys.argv], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    print(result.stdout.replace("[0] ", ""), end="")
    for width, batches in (64, 1000), (2048, 200):
        row = _common.in_process(evaluator, arguments.rounds // 2, width, batches)
        _common.print_row(f"evaluator / `evaluate`, {batches} batches, width {width}", *row)


if __name__ == "__main__":
    main()
