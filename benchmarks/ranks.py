"""Times a step of `fit` on two workers: with DistributedOptimizer, under `prepare`, and in Horovod.

It also times the guards of `prepare`, which compare the workers' weights and batches.
"""

import functools
import os
import pathlib

import _common
import _models
import _processes
import _timing
from _common import size

BATCH = 64  # On each worker.


def small_weights(keras):
    """100 layers, each with a kernel and a bias."""
    stack = [keras.layers.Dense(16, "tanh") for _ in range(size(99, tiny=1))]
    return keras.Sequential([keras.Input((16,)), *stack, keras.layers.Dense(10)])


def models():
    """Each model, and the steps of one timed `fit`."""
    full = {"MLP": (_models.mlp, 10), "200 small weights": (small_weights, 80)}
    return size(full, tiny={"4 small weights": (small_weights, 3)})


def compiled(keras, build, distribute=lambda optimizer: optimizer):
    model, loss = build(keras), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(distribute(keras.optimizers.Adam()), loss)
    return model


def step_ms(model, batch_size, steps, callbacks=()):
    import tensorflow as tf

    data = tf.data.Dataset.from_tensors(_models.random_examples(model, batch_size)).repeat(steps)
    options = {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    return _timing.seconds(model.fit, data, **options) / steps * 1e3


def timing_the_guards():
    """Returns a list, to which each call of a guard from now on adds its seconds."""
    from weightbook.distribute._training import trainer

    seconds = []

    def timed(function):
        def call(*args, **kwargs):
            start = _timing.clock()
            result = function(*args, **kwargs)
            seconds.append(_timing.clock() - start)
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
    for name, (build, steps) in models().items():
        ranks = compiled(keras, build, hvd.DistributedOptimizer)
        with strategy.scope():
            prepared = wb.distribute.prepare(compiled(keras, build))
        on_ranks = functools.partial(step_ms, ranks, BATCH)
        as_prepared = functools.partial(step_ms, prepared, BATCH * hvd.size())
        on_ranks(_timing.WARM_UP, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        as_prepared(_timing.WARM_UP)
        contenders = {
            "ranks": functools.partial(on_ranks, steps),
            "prepared": functools.partial(as_prepared, steps),
        }
        times = _timing.take_turns(contenders, rounds)

        many = hvd.broadcast_object(max(1, round(guarded_seconds * 1e3 / times["prepared"][-1])))
        guard_seconds.clear()
        total_seconds = as_prepared(many) * many / 1e3
        results[name] = times | {"guards": sum(guard_seconds) / total_seconds}
    return results if hvd.rank() == 0 else None


def horovod_worker(rounds):
    import horovod.tensorflow.keras as hvd
    from tensorflow import keras

    hvd.init()
    results = {}
    for name, (build, steps) in models().items():
        model = compiled(keras, build, hvd.DistributedOptimizer)
        step_ms(model, BATCH, _timing.WARM_UP, [hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
        results[name] = _timing.repeat(functools.partial(step_ms, model, BATCH, steps), rounds)
    return results if hvd.rank() == 0 else None


def in_horovod(environment, rounds):
    programs = pathlib.Path(environment, "bin")
    mpirun = programs / "mpirun", "-iface", "lo", "-n", "2", programs / "python"
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))  # As `weightbook launch` sets.
    return _processes.launched(mpirun, horovod_worker, rounds, TF_NUM_INTRAOP_THREADS=threads)


def main():
    parser = _common.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=size(16, tiny=2))
    parser.add_argument(
        "--seconds", type=float, default=size(60, tiny=0.1), help="of the `fit` for the guards"
    )
    parser.add_argument("--horovod", metavar="DIR", help="an environment with Horovod and MPICH")
    arguments = parser.parse_args()
    ours = _processes.on_workers(2, weightbook_worker, arguments.rounds, arguments.seconds)
    theirs = arguments.horovod and in_horovod(arguments.horovod, arguments.rounds)

    _common.print_machine()
    _common.print_header("", "DistributedOptimizer", "`prepare`", "ratio", "guards", "Horovod")
    for name, result in ours.items():
        times = result["ranks"], result["prepared"]
        _common.print_row(
            name,
            *(f"{_timing.median(own):.1f} ms" for own in times),
            _timing.ratio(*times),
            f"{result['guards']:.2%}",
            f"{_timing.median(theirs[name]):.1f} ms" if theirs else "not run",
        )


if __name__ == "__main__":
    main()
