"""Runs an exported file in its own runtime, for a `Child`. Each runtime gets one thread."""

import abc
import dataclasses
import importlib
import pathlib
import re
import statistics
import sys
import time
from typing import Any

import numpy as np

from weightbook._isolated.profiles import profile

# A batch of inputs or outputs, by name.
Arrays = dict[str, np.ndarray]
# The name of a file's one endpoint, unless the user has given it others.
DEFAULT_ENDPOINT = "serving_default"

# Latency is the median of as many calls as fit in this time, within these limits.
_TIMING_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.15, 3, 300
# More than any microcontroller has. The interpreter reports how much of it was used.
_MICRO_ARENA_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class _Port:
    """An input or output. One with a `scale` holds integers that stand for floats."""

    dtype: Any
    shape: list[int | None]
    scale: float = 0
    zero_point: int = 0

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.scale:
            limits = np.iinfo(self.dtype)
            values = (np.rint(values / self.scale) + self.zero_point).clip(limits.min, limits.max)
        return values.astype(self.dtype, copy=False)

    def decode(self, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float32) - self.zero_point) * self.scale if self.scale else values


class Runner(abc.ABC):
    """A subclass loads the file in `_load`, sets `_inputs` there, and runs a batch in `_call`.

    Attributes:
        MAX_CHECKED_BATCHES: A check takes no more than so many, if the runner is slow.
    """

    NAME: str
    MODULE: str
    MAX_CHECKED_BATCHES: int | None = None
    _inputs: dict[str, _Port]

    def __init__(self, path: str, endpoint: str | None) -> None:
        self._path, self._endpoint = path, endpoint or DEFAULT_ENDPOINT
        self._extremes: dict[str, list[float]] = {}
        self._library = importlib.import_module(self.MODULE)
        self._start_library()
        self._memory_before = _memory("VmRSS")
        self._load()

    def input_shapes(self) -> dict[str, list[int | None]]:
        return {name: port.shape for name, port in self._inputs.items()}

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs. A file with a fixed batch size is called as often as it takes."""
        size, count = self._batch_size(), next((len(x) for x in inputs.values() if x.ndim), 1)
        if size is None or size == count:
            return self._call(self._encoded(inputs))
        # The last batch is filled up with inputs from the first.
        rows = np.arange(count + -count % size).reshape(-1, size) % count
        parts = [self._call(self._encoded(inputs, each)) for each in rows]
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}

    def measure(self, inputs: Arrays) -> tuple[float, int | None]:
        """The seconds for the first input, and the bytes that loading and running have added."""
        batch = self._encoded(inputs, np.zeros(self._batch_size() or 1, int))
        self._call(batch)
        times: list[float] = []
        while len(times) < _MIN_CALLS or (sum(times) < _TIMING_SECONDS and len(times) < _MAX_CALLS):
            start = time.perf_counter()
            self._call(batch)
            times.append(time.perf_counter() - start)
        before, peak = self._memory_before, _memory("VmHWM")
        return statistics.median(times), peak - before if before and peak else None

    def profiles(self, inputs: Arrays) -> list[list[float]]:
        """The profile of each output."""
        return list(filter(None, map(profile, self._call(self._encoded(inputs)).values())))

    def extremes(self, batches: list[Arrays]) -> dict[str, list[float]]:
        """The lowest and the highest value of each output of floats, in all the batches so far."""
        for batch in batches:
            for name, y in self._call(self._encoded(batch)).items():
                if y.dtype.kind == "f" and y.size:
                    low, high = self._extremes.get(name, (0, 0))
                    self._extremes[name] = [float(y.min(initial=low)), float(y.max(initial=high))]
        return self._extremes

    def print_arena(self) -> None:  # noqa: B027
        """For a runtime that has one. Its interpreter has no other way to tell its size."""

    def _start_library(self) -> None:  # noqa: B027
        """Sets up what any file would need, so that it does not count as this one's memory."""

    @abc.abstractmethod
    def _load(self) -> None: ...

    @abc.abstractmethod
    def _call(self, inputs: Arrays) -> Arrays: ...

    def _batch_size(self) -> int | None:
        return next(iter(next(iter(self._inputs.values())).shape), None)

    def _encoded(self, inputs: Arrays, rows: np.ndarray | None = None) -> Arrays:
        if rows is not None:
            inputs = {name: x[rows] if x.ndim else x for name, x in inputs.items()}
        return {name: port.encode(inputs[name]) for name, port in self._inputs.items()}


class LiteRTRunner(Runner):
    NAME, MODULE = "LiteRT", "ai_edge_litert.interpreter"
    _KERNELS = "AUTO"

    def _load(self) -> None:
        kernels = getattr(self._library.OpResolverType, self._KERNELS)
        self._interpreter = self._library.Interpreter(
            self._path, num_threads=1, experimental_op_resolver_type=kernels
        )
        is_named = self._endpoint in self._interpreter.get_signature_list()
        self._serve = self._interpreter.get_signature_runner(self._endpoint if is_named else None)
        self._inputs = self._ports(self._serve.get_input_details())
        self._outputs = self._ports(self._serve.get_output_details())

    def _call(self, inputs: Arrays) -> Arrays:
        return {name: self._outputs[name].decode(y) for name, y in self._serve(**inputs).items()}

    def _ports(self, details: dict[str, Any]) -> dict[str, _Port]:
        return {
            name: _Port(each["dtype"], _sizes(each["shape_signature"]), *each["quantization"])
            for name, each in details.items()
        }


class BuiltInRunner(LiteRTRunner):
    """As in an app that has no XNNPACK."""

    NAME, MAX_CHECKED_BATCHES = "LiteRT without XNNPACK", 2
    _KERNELS = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


class MicroRunner(Runner):
    NAME, MODULE = "LiteRT Micro", "tflite_micro.python.tflite_micro.runtime"
    OWN_OP = b"TFLM_DECODE"

    def print_arena(self) -> None:
        self._interpreter.print_allocations()

    def _load(self) -> None:
        data = pathlib.Path(self._path).read_bytes()
        self._interpreter = self._library.Interpreter.from_bytes(
            data, arena_size=_MICRO_ARENA_BYTES
        )
        # The interpreter knows its inputs and outputs only by position.
        model = self._library.convert_bytearray_to_object(data)
        signature, graph = model.signatureDefs[0], model.subgraphs[0]
        self._inputs = self._ports(signature.inputs, graph.inputs, "get_input_details")
        self._outputs = self._ports(signature.outputs, graph.outputs, "get_output_details")

    def _call(self, inputs: Arrays) -> Arrays:
        for position, values in enumerate(inputs.values()):
            self._interpreter.set_input(np.ascontiguousarray(values), position)
        self._interpreter.invoke()
        return {
            name: port.decode(self._interpreter.get_output(position).copy())
            for position, (name, port) in enumerate(self._outputs.items())
        }

    def _ports(self, named: list[Any], tensors: list[int], getter: str) -> dict[str, _Port]:
        names, ports = {each.tensorIndex: each.name.decode() for each in named}, {}
        for position, tensor in enumerate(tensors):
            details = getattr(self._interpreter, getter)(position)
            found = details["quantization_parameters"]
            affine = (*found["scales"][:1].tolist(), *found["zero_points"][:1].tolist())
            ports[names[tensor]] = _Port(details["dtype"], _sizes(details["shape"]), *affine)
        return ports


class OnnxRunner(Runner):
    NAME, MODULE = "ONNX Runtime", "onnxruntime"

    def _load(self) -> None:
        options, path = self._library.SessionOptions(), pathlib.Path(self._path)
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # Its exceptions say the same as its log.
        path = path / f"{self._endpoint}.onnx" if path.is_dir() else path
        self._session = self._library.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._inputs = {}
        for each in self._session.get_inputs():
            kind = each.type.removeprefix("tensor(").removesuffix(")")
            dtype = {"float": "float32", "string": "bytes"}.get(kind, kind)
            self._inputs[each.name] = _Port(dtype, _sizes(each.shape))

    def _call(self, inputs: Arrays) -> Arrays:
        names = [each.name for each in self._session.get_outputs()]
        outputs = self._session.run(names, {name: _as_text(x) for name, x in inputs.items()})
        return {
            name: np.char.encode(y.astype(str)) if y.dtype == object else y
            for name, y in zip(names, outputs, strict=True)
            if isinstance(y, np.ndarray)  # And not a sequence.
        }


class SavedModelRunner(Runner):
    NAME, MODULE = "TensorFlow", "tensorflow"

    def _start_library(self) -> None:
        tf = self._library
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.function(lambda: tf.ones([2, 2]) @ tf.ones([2, 2]), autograph=False)()

    def _load(self) -> None:
        self._loaded = self._library.saved_model.load(self._path)
        self._serve = self._loaded.signatures[self._endpoint]
        self._inputs = {
            name: _Port(spec.dtype.as_numpy_dtype, _sizes(spec.shape.as_list()))
            for name, spec in self._serve.structured_input_signature[1].items()
        }

    def _call(self, inputs: Arrays) -> Arrays:
        tf = self._library
        outputs = self._serve(**{name: tf.constant(x) for name, x in inputs.items()})
        return {
            name: np.asarray(tf.cast(y, "float32") if y.dtype == tf.bfloat16 else y)
            for name, y in outputs.items()
        }


def _as_text(x: np.ndarray) -> np.ndarray:
    """ONNX's strings are text, where TensorFlow's are bytes."""
    return np.char.decode(x).astype(object) if x.dtype.kind == "S" else x


def _sizes(shape: Any) -> list[int | None]:
    """With None for each open size, which each runtime marks in its own way."""
    return [int(n) if isinstance(n, int | np.integer) and n > 0 else None for n in shape]


def _memory(field: str) -> int | None:
    """This process's resident bytes: now ("VmRSS") or at most ("VmHWM"). Only Linux tells."""
    if sys.platform != "linux":
        return None
    found = re.search(rf"{field}:\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else None
