"""Step time, peak memory and clustering time on an MLP: plain, weightbook and tfmot."""

import functools

import _common
import _models
import _processes
import _timing
from _common import size

BATCH = 128


def measure(name, k, width, steps):
    keras, cluster, _ = _common.library(name)
    keras.utils.set_random_seed(0)
    model = _models.mlp(keras, width)
    weights, watch = model.count_params(), _timing.Stopwatch()
    # `model` stays in memory beside its clustered copy, as it does in a user's script.
    clustered = cluster(model, k)
    clustering = watch.seconds()

    x, y = _models.random_examples(model, (_timing.WARM_UP + steps) * BATCH)
    seconds = _timing.step_seconds(keras, _models.compiled(keras, clustered), x, y, BATCH)
    step = 1e3 * _timing.median(seconds[_timing.WARM_UP :])
    return {"weights": weights, "step": step, "memory": _common.memory_mb(), "time": clustering}


def table(contenders, width, steps, rounds):
    run = functools.partial(_processes.in_process, measure)
    results = _timing.take_turns(
        {each: functools.partial(run, *each, width, steps) for each in contenders}, rounds
    )
    plain = results[contenders[0]]
    print(f"\n784-{width}-{width}-10, {plain['weights'][0] / 1e6:.1f}M weights")
    _common.print_header("", "step", "x plain", "peak memory", "x plain", "cluster_weights")
    for (name, k), own in results.items():
        value = {key: _timing.median(own[key]) for key in own}
        ratio = {key: _timing.ratio(own[key], plain[key]) for key in ("step", "memory")}
        _common.print_row(
            f"{name}, k={k}" if k else name,
            *(f"{value['step']:.1f} ms", ratio["step"]),
            *(f"{value['memory']:.0f} MB", ratio["memory"]),
            f"{value['time']:.2f} s" if k else "",
        )


def main():
    parser = _common.parser(__doc__)
    parser.add_argument(
        "--rounds", type=int, default=size(5, tiny=1), help="processes for each row"
    )
    parser.add_argument(
        "--steps", type=int, default=size(40, tiny=2), help="timed steps in each process"
    )
    parser.add_argument("--width", type=int, default=size(2048, tiny=32))
    parser.add_argument("--tfmot-256", action="store_true", help="add tfmot at k=256: needs 14 GB")
    parser.add_argument("--large", action="store_true", help="ten times the weights, without tfmot")
    arguments = parser.parse_args()

    _common.print_machine()
    contenders = [("plain", None), ("weightbook", 16), ("weightbook", 256)]
    if arguments.large:
        table(contenders, size(7250, tiny=100), arguments.steps, arguments.rounds)
    else:
        contenders += [("tfmot", 16), ("tfmot", 256)][: 1 + arguments.tfmot_256]
        table(contenders, arguments.width, arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()
