"""The clock of all benchmarks, and their one way of taking a time and a ratio.

Contenders take turns in rounds, so that a slow spell of the machine affects them all. A time is the
median of its rounds. A ratio is the median of the rounds' own ratios, shown with their spread.

The peers' environments import this too, so it needs only the standard library.
"""

import os
import time
from statistics import median

WARM_UP = 3  # Steps of `fit` to leave out, because the first ones trace and allocate.

clock = time.perf_counter


def processor_clock():
    """The processor time of this process, and of those of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


class Stopwatch:
    """Runs from when it is made.

    Attributes:
        laps: For each call of `lap`, the seconds since the one before, or since the start.
    """

    def __init__(self):
        self.laps, self._processor_start = [], processor_clock()
        self._start = self._lap_start = clock()

    def seconds(self):
        return clock() - self._start

    def processor_seconds(self):
        return processor_clock() - self._processor_start

    def lap(self):
        now = clock()
        self.laps.append(now - self._lap_start)
        self._lap_start = now


def seconds(function, *arguments, **options):
    """How long one call takes."""
    start = clock()
    function(*arguments, **options)
    return clock() - start


def step_seconds(keras, model, *data, callbacks=(), **options):
    """Fits the model, and gives each step's time. The first counts from the call of `fit`."""
    lap = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: watch.lap())
    watch = Stopwatch()
    model.fit(*data, verbose=0, callbacks=[lap, *callbacks], **options)
    return watch.laps


def take_turns(contenders, rounds):
    """Calls each of a dict of functions once in each round. Gives each one's results, by its name.

    The results are a list with an item for each round. A function that measures several things
    returns a dict, and gets a dict of such lists.
    """
    results = {name: [] for name in contenders}
    for number in range(rounds):
        # Every other round runs backwards, so that the order favours nobody.
        for name in reversed(contenders) if number % 2 else contenders:
            results[name].append(contenders[name]())
    for name, own in results.items():
        if own and isinstance(own[0], dict):
            results[name] = {field: [each[field] for each in own] for field in own[0]}
    return results


def repeat(function, rounds):
    """`take_turns` for one function."""
    return take_turns({"only": function}, rounds)["only"]


def spread(values, spec=".2f"):
    """The median, the lowest and the highest, as "1.02 (0.96 to 1.09)". One value stands alone."""
    middle, lowest, highest = (format(f(values), spec) for f in (median, min, max))
    return f"{middle} ({lowest} to {highest})" if len(values) > 1 else middle


def ratio(values, references, spec=".2f"):
    """The `spread` of the rounds' ratios. Its median need not be the quotient of the medians."""
    return spread([a / b for a, b in zip(values, references, strict=True)], spec)
