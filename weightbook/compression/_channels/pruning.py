"""`prune_channels`: runs the steps in order."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from weightbook import _data, _model, _wrappers
from weightbook._base import arguments, terminal
from weightbook._model import Weight
from weightbook._wrappers import narrowing
from weightbook.compression import _language, _objective, _outputs
from weightbook.compression._channels import choosing, masking, rebuilding, retraining
from weightbook.compression._channels.groups import Channels, Costs, Group, output_axis
from weightbook.compression._channels.report import ChannelReport, LayerWidth
from weightbook.compression._channels.tracing import Trace
from weightbook.compression._measure import calibration
from weightbook.compression._running import Runner
from weightbook.distribute._cluster.chief import outside_scope
from weightbook.distribute._cluster.variables import scope_of

# To measure all the groups takes up to so many multiplications, and so many batches for each.
_MEASURING, _MEASURED_BATCHES = 5e11, 8
# More passes than calibration makes, so that it measures on other variations of photographs.
_UNSEEN = 50


def prune_channels(
    model: keras.Model,
    *,
    flops: float,
    calibration_data: Any,
    outputs: str = "auto",
    batch_size: int | None = None,
    tuning_steps: int | None = None,
    verbose: bool = False,
    progress: bool = True,
) -> keras.Model:
    """Makes a faster model, with fewer filters, neurons and attention heads. It needs no labels.

    >>> slim = wb.prune_channels(model, flops=0.5, calibration_data=x, tuning_steps=0)
    >>> slim.get_layer("hidden").units < model.get_layer("hidden").units
    True
    >>> slim.channel_report.layers["logits"].note
    "they are the model's outputs"

    Args:
        model: A built float model, which is not changed.
        flops: The share of its multiplications to keep, at most.
        calibration_data: Typical inputs, as for `compress`.
        outputs: As for `compress`.
        batch_size: As for `compress`.
        tuning_steps: Steps of tuning the weights that stay, against the model's outputs. By
            default, from the model's cost.
        verbose: Print every step, and the report.
        progress: As for `compress`.

    Returns:
        An ordinary model, which is not compiled. Its `channel_report` has each layer's width before
        and after, and why a layer had to stay whole.

    Raises:
        ValueError: If `flops` cannot be met. It gives the least that can.
    """
    _model.check_model(model)
    if _wrappers.wrappers(model):
        raise ValueError(
            f"{model.name} is compressed already. Prune the float model's channels first."
        )
    if arguments.positive("flops", flops) > 1:
        raise ValueError(
            f"flops is the share of the multiplications to keep, up to 1; got {flops}."
        )
    _objective.check_kind(outputs)
    steps = None if tuning_steps is None else arguments.integer("tuning_steps", tuning_steps, 0)
    show = arguments.flag("verbose", verbose) or (
        None if arguments.flag("progress", progress) else False
    )
    if calibration_data is None:
        raise ValueError("prune_channels needs calibration_data: a few hundred typical inputs.")
    if text := _data.running_text(model, calibration_data, "calibration_data"):
        calibration_data = _language.sequences(model, text, measures_all=False)
    batches = _data.calibration_batches(model, calibration_data, batch_size)

    # The result's variables belong to the model's strategy. The work is done on one device.
    with scope_of(model.weights):
        local, widths, report = outside_scope(
            _pruned, model, calibration_data, batches, flops, outputs, steps, show
        )
        slim = _wrappers.copy_layers([local])[0] if tf.distribute.has_strategy() else local
    rebuilding.free_copies(model)
    narrowing.make_savable(slim, model, widths)
    slim.channel_report = report
    if show:
        print(report, flush=True)
    return slim


def _pruned(
    model: keras.Model,
    data: Any,
    batches: list[Any],
    flops: float,
    kind: str,
    steps: int | None,
    show: terminal.Show,
) -> tuple[keras.Model, narrowing.Widths, ChannelReport]:
    runner = Runner(model, batches, holds_out=False)
    objective = _objective.Objective.of(model, _outputs.floats(runner.state.first_outputs), kind)
    terminal.announcer(show)(f"Tracing {model.name}")
    channels = Channels(Trace(runner))
    failed = rebuilding.failures(runner, channels, channels.groups)
    whole = channels.whole | {w: why for group, why in failed.items() for w in group.makers}
    groups = [group for group in channels.groups if group not in failed]
    costs = Costs(channels, groups)
    _check_reachable(costs, groups, whole, flops)

    numbers = np.concatenate([[-1], *(group.channels for group in groups)])
    readers = [w for w in channels.readers if np.isin(channels.of_columns(w), numbers).any()]
    by_key = calibration.calibrate(runner, readers, objective, show)[0] if readers else {}
    curvatures = {weight: by_key[weight.key] for weight in readers}
    ranked = terminal.track("Ranking the channels of group", groups, show=show)
    rankings = {group: choosing.rank(channels, group, curvatures) for group in ranked}
    removed = choosing.choose(costs, rankings, flops)
    if len(groups) > 1 and objective.mean_squares:
        # The estimates compare a group's channels well. Between groups, they are off by factors.
        trials = {group: choosing.trial(group, len(removed[group])) for group in groups}
        masks = [channels.as_mask({g: rankings[g].without(g, step)}) for g, step in trials.items()]
        count = np.clip(_MEASURING / (len(groups) * costs.multiplications), 1, _MEASURED_BATCHES)
        some = [runner.again(i, _UNSEEN) for i in runner.fitted[::-1][: int(count)]]
        losses = masking.losses(runner, channels, objective, curvatures, masks, some)
        for group in terminal.track("Measuring group", groups, show=show):
            rankings[group] = rankings[group].corrected(trials[group], next(losses))
        removed = choosing.choose(costs, rankings, flops)
    try:
        slim, widths = rebuilding.without(runner, channels, removed, curvatures)
    except rebuilding.CannotNarrow as error:
        raise ValueError(f"The channels of {model.name} cannot be pruned so: {error}") from error
    del by_key, curvatures

    steps = retraining.default_steps(costs, slim) if steps is None else steps
    if steps and objective.mean_squares and any(map(len, removed.values())):
        hinted = retraining.hinted_layers(model, channels, channels.as_mask(removed))
        batches = retraining.more_batches(model, data, batches, steps)
        retraining.retrain(model, slim, hinted, batches, objective, steps, show)
    left = costs.flops(np.array([group.widths[0] - len(removed[group]) for group in groups]))
    return slim, widths, ChannelReport(left, _layers(channels, removed, whole))


def _check_reachable(
    costs: Costs, groups: list[Group], whole: dict[Weight, str], flops: float
) -> None:
    if (least := costs.flops(np.array([group.widths[-1] for group in groups]))) > flops:
        causes = "".join(
            f" {_layer_key(w)} stays whole, as {why}." for w, why in [*whole.items()][:4]
        )
        least = math.ceil(least * 1000) / 1000
        raise ValueError(f"flops={flops:g} cannot be met. The least possible is {least:g}.{causes}")


def _layers(
    channels: Channels, removed: dict[Group, np.ndarray], whole: dict[Weight, str]
) -> dict[str, LayerWidth]:
    is_kept, found = channels.as_mask(removed), dict[str, LayerWidth]()
    for weight, tensor in channels.trace.weights.items():
        if (axis := output_axis(weight)) >= 0:
            kept = is_kept[channels.of(tensor)[axis]]
            width = LayerWidth(len(kept), int(kept.sum()), whole.get(weight, "") * bool(kept.all()))
            found.setdefault(_layer_key(weight), width)
    return found


def _layer_key(weight: Weight) -> str:
    return weight.key.rpartition("/")[0] or weight.key
