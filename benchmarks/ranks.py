"""Times a step of `fit` on two workers: with DistributedOptimizer, under `prepare`, and in Horovod.

It also times the guards of `prepare`, which compare the workers' weights and batches.
"""

import argparse
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

import _common

BATCH = 64  # On each worker.


def small_weights(keras):
    """100 layers, each with a kernel and a bias."""
    stack = [keras.layers.Dense(16, "tanh") for _ in range(99)]
    return keras.Sequential([keras.Input((16,)), *stack, keras.layers.Dense(10)])


# Each model, and the steps of one timed `fit`.
MODELS = {"MLP": (_common.mlp, 10), "200 small weights": (small_weights, 80)}


def compiled(keras, build, distribute=lambda optimizer: optimizer):
    model, loss = build(keras), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(distribute(keras.optimizers.Adam()), loss)
    return model


def step_ms(model, batch_size, steps, callbacks=()):
    import numpy as np
    import tensorflow as tf

    rng = np.random.default_rng(0)
    x = rng.random((batch_size, model.input_shape[1]), "float32")
    data = tf.data.Dataset.from_tensors((x, rng.integers(10, size=batch_size))).repeat(steps)
    start = time.perf_counter()
    model.fit(data, shuffle=False, verbose=0, callbacks=list(callbacks))
    return (time.perf_counter() - start) / steps * 1e3


def timing_the_guards():
    """Returns a list, to which each call of a guard from now on adds its seconds."""
    from weightbook.distribute._training import trainer

    seconds = []

    def timed(function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return call

    for name in "before_step", "record", "after_step", "end_run":
        setattr(trainer.Guard, name, timed(getattr(trainer.Guard, name)))
    trainer.check_lengths = timed(trainer.check_lengths)
    return seconds


def weightbook_worker(rounds, guarded_seconds):
    import keras

    import weightbook as wb
    import weightbook.horovod.tensorflow.keras as hvd

    hvd.init()
    strategy, guard_seconds, results = wb.distribute.init(), timing_the_guards(), {}
    for name, (build, steps) in MODELS.items():
        ranks = compiled(keras, build, hvd.DistributedOptimizer)
        with strategy.scope():
            prepared = wb.distribute.prepare(compiled(keras, build))
        jobs = (ranks, BATCH), (prepared, BATCH * hvd.size())
        step_ms(*jobs[0], 3, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        step_ms(*jobs[1], 3)
        # Each goes first in half of the rounds, so that the order favours neither.
        orders = [(-1) ** i for i in range(rounds)]
        pairs = [[step_ms(*job, steps) for job in jobs[::order]][::order] for order in orders]

        many = hvd.broadcast_object(round(guarded_seconds * 1e3 / pairs[-1][1]))
        guard_seconds.clear()
        total_seconds = step_ms(*jobs[1], many) * many / 1e3
        results[name] = {"pairs": pairs, "guards": sum(guard_seconds) / total_seconds}
    return results if hvd.rank() == 0 else None


def horovod_worker(rounds, _):
    import horovod.tensorflow.keras as hvd
    from tensorflow import keras

    hvd.init()
    results = {}
    for name, (build, steps) in MODELS.items():
        model = compiled(keras, build, hvd.DistributedOptimizer)
        step_ms(model, BATCH, 3, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        results[name] = [step_ms(model, BATCH, steps) for _ in range(rounds)]
    return results if hvd.rank() == 0 else None


def on_two_workers(launcher, worker):
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))  # As `weightbook launch` sets.
    result = subprocess.run(
        [*launcher, *sys.argv, f"--worker={worker.__name__}"],
        env=os.environ | {"TF_NUM_INTRAOP_THREADS": threads},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return json.loads(result.stdout[result.stdout.index("{") :].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60, help="of the `fit` for the guards")
    parser.add_argument("--horovod", metavar="DIR", help="an environment with Horovod and MPICH")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        results = globals()[arguments.worker](arguments.rounds, arguments.seconds)
        return results and print(json.dumps(results))

    launch = sys.executable, "-m", "_weightbook_main", "launch", "-n2"
    ours, theirs = on_two_workers(launch, weightbook_worker), None
    if arguments.horovod:
        programs = pathlib.Path(arguments.horovod, "bin")
        mpirun = programs / "mpirun", "-iface", "lo", "-n", "2", programs / "python"
        theirs = on_two_workers(mpirun, horovod_worker)

    _common.print_machine()
    _common.print_header("", "DistributedOptimizer", "`prepare`", "ratio", "guards", "Horovod")
    for name, result in ours.items():
        times = [statistics.median(column) for column in zip(*result["pairs"], strict=True)]
        _common.print_row(
            name,
            *(f"{ms:.1f} ms" for ms in times),
            _common.median_and_range((a / b for a, b in result["pairs"]), ".2f"),
            f"{result['guards']:.2%}",
            f"{statistics.median(theirs[name]):.1f} ms" if theirs else "not run",
        )


if __name__ == "__main__":
    main()
