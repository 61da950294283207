"""The groups of channels that can be pruned, and what the model costs without some of them."""

import dataclasses
import math
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from weightbook._model import Weight
from weightbook.compression._channels.coupling import Coupling, Work
from weightbook.compression._channels.tracing import Trace

# From each of these widths on, the runtimes' kernels are fastest with a multiple of so many.
_MULTIPLES = (512, 32), (128, 16), (32, 8), (8, 4), (0, 1)
# A channel with so many outputs of one kernel, such as an attention head, needs no multiple.
_WIDE_CHANNEL = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Channels that lie on the same axes of the same weights.

    Attributes:
        weights: Those that have them on an axis.
        makers: Those whose outputs they are.
        widths: The numbers of them that it may keep, from all down.
    """

    channels: np.ndarray
    weights: list[Weight]
    makers: list[Weight]
    widths: list[int]


class Channels:
    """A channel is a number of `Coupling`, with all that is joined to it.

    Attributes:
        whole: For each kernel whose outputs cannot be pruned, why.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace, self._coupling = trace, Coupling(trace)
        self._roots, reasons = self._coupling.channels()
        self.count, self.readers = len(self._roots), list(self._coupling.readers)
        self.norms = {layer: self._roots[ids] for layer, ids in self._coupling.norms.items()}
        self.whole: dict[Weight, str] = {}
        places: dict[int, list[tuple[Weight, int]]] = {}
        for weight, tensor in trace.weights.items():
            for axis, channels in enumerate(self.of(tensor)):
                for channel in np.unique(channels).tolist():
                    if channel not in reasons:
                        places.setdefault(channel, []).append((weight, axis))
                    elif axis == output_axis(weight) and reasons[channel]:
                        self.whole.setdefault(weight, reasons[channel])
        alike: dict[tuple[tuple[Weight, int], ...], list[int]] = {}
        for channel, own in places.items():
            alike.setdefault(tuple(own), []).append(channel)
        groups = (self._group(np.array(channels), own) for own, channels in alike.items())
        self.groups = [group for group in groups if group and len(group.widths) > 1]

    def of(self, tensor: tf.Tensor) -> list[np.ndarray]:
        """For each axis, the channel at each position."""
        return [self._roots[ids] for ids in self._coupling.of(tensor)]

    def of_columns(self, weight: Weight) -> np.ndarray:
        """`[axes, columns]`: the channels that each column of a kernel reads."""
        axes = enumerate(self.of(self.trace.weights[weight]))
        own = [ids for axis, ids in axes if axis not in (weight.channel_axes or ())]
        return np.reshape(np.meshgrid(*own, indexing="ij"), (len(own), -1))

    def as_mask(self, removed: Mapping[Group, np.ndarray]) -> np.ndarray:
        """Whether each channel is kept."""
        is_kept = np.ones(self.count, bool)
        for channels in removed.values():
            is_kept[channels] = False
        return is_kept

    def work(self) -> list[Work]:
        """With channels on its axes."""
        found = [w._replace(axes=[self._roots[ids] for ids in w.axes]) for w in self._coupling.work]
        # A loop or a compiled call hides its products, but not how often it reads its kernel.
        for weight, tensor in self.trace.weights.items():
            layer = next((x for x in reversed(weight.ancestors) if x in self.trace.calls), None)
            if layer and weight.channel_axes and _is_hidden(tensor):
                inputs, outputs = self.trace.calls[layer]
                x = (inputs if isinstance(layer, keras.layers.RNN) else outputs)[0]
                count = weight.size * math.prod(n or 1 for n in x.shape[:-1])
                found.append(Work(count, count, []))
        return found

    def _group(self, channels: np.ndarray, places: tuple[tuple[Weight, int], ...]) -> Group | None:
        makers = [weight for weight, axis in places if axis == output_axis(weight)]
        if not makers:
            return None
        axes, count = makers[0].channel_axes or (), len(channels)
        outputs = np.isin(self.of(self.trace.weights[makers[0]])[output_axis(makers[0])], channels)
        size = outputs.sum() * math.prod(makers[0].shape[axis] for axis in axes[1:]) // count
        step = 1 if size >= _WIDE_CHANNEL else next(n for least, n in _MULTIPLES if count >= least)
        widths = [count, *range((count - 1) // step * step, 0, -step)]
        return Group(channels, [weight for weight, _ in places], makers, widths)


def output_axis(weight: Weight) -> int:
    """The axis of a kernel or a table that counts what its layer gives. For any other it is -1."""
    if weight.is_looked_up:
        return 1
    is_kernel = "kernel" in weight.name and not weight.is_depthwise
    return weight.channel_axes[0] if weight.channel_axes and is_kernel else -1


def _is_hidden(tensor: tf.Tensor) -> bool:
    return any(
        "While" in op.type
        or "PartitionedCall" in op.type
        or (op.type in ("Identity", "Cast") and _is_hidden(op.outputs[0]))
        for op in tensor.consumers()
    )


class Costs:
    """The multiplications and the time of a model, for the widths of these groups.

    Attributes:
        multiplications: For one batch, at full width.
        time: Of the same, in units of one multiplication of a matrix product.
    """

    def __init__(self, channels: Channels, groups: list[Group]) -> None:
        owners, work = np.full(channels.count, len(groups)), channels.work()
        for i, group in enumerate(groups):
            owners[group.channels] = i
        self._full = np.array([group.widths[0] for group in groups], float)
        self._multiplications, self._times = np.array([each[:2] for each in work]).reshape(-1, 2).T
        self.multiplications = float(self._multiplications.sum())
        self.time = float(self._times.sum())
        axes = [(i, owners[ids]) for i, each in enumerate(work) for ids in each.axes]
        axes = [(i, own) for i, own in axes if own.min() < len(groups)]
        self._ops = np.array([i for i, _ in axes], int)
        # For each axis that can shrink, the share of it that is each group's.
        shares = [np.bincount(own, minlength=len(groups) + 1)[:-1] / len(own) for _, own in axes]
        self._shares = np.reshape(shares, (len(axes), len(groups)))

    def flops(self, widths: np.ndarray) -> float:
        """The share of the multiplications that is left."""
        return float(self._multiplications @ self._left(widths)[1] / max(self.multiplications, 1))

    def time_of_a_channel(self, widths: np.ndarray) -> np.ndarray:
        """For each group."""
        of_axes, of_ops = self._left(widths)
        return ((self._times * of_ops)[self._ops] / of_axes) @ self._shares / self._full

    def _left(self, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        of_axes, of_ops = 1 - self._shares @ (1 - widths / self._full), np.ones(len(self._times))
        np.multiply.at(of_ops, self._ops, of_axes)
        return of_axes, of_ops
