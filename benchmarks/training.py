"""Step time, peak memory and clustering time on an MLP: plain, weightbook and tfmot."""

import argparse
import statistics
import time

import _common

WARM_UP = 3  # Steps that are not timed, because the first ones trace and allocate.
BATCH = 128


def measure(name, k, width, steps):
    import numpy as np

    keras, cluster, _ = _common.library(name)
    keras.utils.set_random_seed(0)
    model = _common.mlp(keras, width)
    weights, start = model.count_params(), time.perf_counter()
    # `model` stays in memory beside its clustered copy, as it does in a user's script.
    clustered = cluster(model, k)
    clustering = time.perf_counter() - start

    rng, count = np.random.default_rng(0), (WARM_UP + steps) * BATCH
    x, y = rng.random((count, 784), "float32"), rng.integers(10, size=count)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    clustered.compile(keras.optimizers.Adam(), loss, jit_compile=False)
    ends = []
    timer = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    clustered.fit(x, y, BATCH, verbose=0, callbacks=[timer])
    step = np.median(np.diff(ends[WARM_UP - 1 :])) * 1e3
    return {"weights": weights, "step": step, "memory": _common.memory_mb(), "time": clustering}


def table(contenders, width, steps, rounds):
    # Each round runs every contender once, so that a slow spell of the machine affects them all.
    runs = [
        [_common.in_process(measure, name, k, width, steps) for name, k in contenders]
        for _ in range(rounds)
    ]
    print(f"\n784-{width}-{width}-10, {runs[0][0]['weights'] / 1e6:.1f}M weights")
    _common.print_header("", "step", "x plain", "peak memory", "x plain", "cluster_weights")
    for i, (name, k) in enumerate(contenders):
        value = {key: statistics.median(run[i][key] for run in runs) for key in runs[0][i]}
        ratio = {
            key: _common.median_and_range(run[i][key] / run[0][key] for run in runs)
            for key in ("step", "memory")
        }
        _common.print_row(
            f"{name}, k={k}" if k else name,
            *(f"{value['step']:.1f} ms", ratio["step"]),
            *(f"{value['memory']:.0f} MB", ratio["memory"]),
            f"{value['time']:.2f} s" if k else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="processes for each row")
    parser.add_argument("--steps", type=int, default=40, help="timed steps in each process")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tfmot-256", action="store_true", help="add tfmot at k=256: needs 14 GB")
    parser.add_argument("--large", action="store_true", help="ten times the weights, without tfmot")
    arguments = parser.parse_args()

    _common.print_machine()
    contenders = [("plain", None), ("weightbook", 16), ("weightbook", 256)]
    if arguments.large:
        table(contenders, 7250, arguments.steps, arguments.rounds)
    else:
        contenders += [("tfmot", 16), ("tfmot", 256)][: 1 + arguments.tfmot_256]
        table(contenders, arguments.width, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
