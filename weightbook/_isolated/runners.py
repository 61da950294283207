"""Runs an exported file in its own runtime, for a `Child`. Each runtime gets one thread."""

import abc
import contextlib
import dataclasses
import importlib
import pathlib
import re
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightbook._isolated.fingerprints import fingerprint

# A batch of inputs or outputs, by name.
Arrays = dict[str, np.ndarray]

# Latency is the median of as many calls as fit in this time, within these limits.
_TIMING_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.5, 5, 1000
# More than any microcontroller has. The interpreter reports how much of it was used.
_MICRO_ARENA_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class _Port:
    """An input or output. One with a `scale` holds integers that stand for floats."""

    dtype: Any
    batch_size: int | None = None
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
    """A subclass loads the file in `_load`, sets `_inputs` there, and runs a batch in `_call`."""

    NAME: str
    MODULE: str
    _inputs: dict[str, _Port]

    def __init__(self, path: str) -> None:
        self._path, self._library = path, importlib.import_module(self.MODULE)
        self._start_library()
        self._memory_before = _memory("VmRSS")
        self._load()

    def input_names(self) -> list[str]:
        return list(self._inputs)

    def run(self, inputs: Arrays) -> Arrays:
        """The outputs. A file with a fixed batch size is called as often as it takes."""
        size, count = self._batch_size(), _length(inputs)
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

    def fingerprints(self, inputs: Arrays) -> list[list[float]]:
        """The fingerprint of each tensor that the file computes for one batch."""
        return list(filter(None, map(fingerprint, self._all_tensors(self._encoded(inputs)))))

    def _start_library(self) -> None:  # noqa: B027
        """Sets up what any file would need, so that it does not count as this one's memory."""

    @abc.abstractmethod
    def _load(self) -> None: ...

    @abc.abstractmethod
    def _call(self, inputs: Arrays) -> Arrays: ...

    def _all_tensors(self, inputs: Arrays) -> Iterator[np.ndarray]:
        return iter(())

    def _batch_size(self) -> int | None:
        return next(iter(self._inputs.values())).batch_size

    def _encoded(self, inputs: Arrays, rows: np.ndarray | None = None) -> Arrays:
        return {
            name: port.encode(
                inputs[name] if rows is None or not inputs[name].ndim else inputs[name][rows]
            )
            for name, port in self._inputs.items()
        }


class LiteRTRunner(Runner):
    NAME, MODULE = "LiteRT", "ai_edge_litert.interpreter"

    def _load(self) -> None:
        self._interpreter = self._library.Interpreter(self._path, num_threads=1)
        self._serve = self._signature(self._interpreter)
        self._inputs = self._ports(self._serve.get_input_details())
        self._outputs = self._ports(self._serve.get_output_details())

    def _call(self, inputs: Arrays) -> Arrays:
        return {name: self._outputs[name].decode(y) for name, y in self._serve(**inputs).items()}

    def _all_tensors(self, inputs: Arrays) -> Iterator[np.ndarray]:
        interpreter = self._library.Interpreter(self._path, experimental_preserve_all_tensors=True)
        self._signature(interpreter)(**inputs)
        for details in interpreter.get_tensor_details():
            with contextlib.suppress(ValueError):  # It is scratch space, or a resource.
                yield interpreter.get_tensor(details["index"])

    def _signature(self, interpreter: Any) -> Any:
        has_default = "serving_default" in interpreter.get_signature_list()
        return interpreter.get_signature_runner("serving_default" if has_default else None)

    def _ports(self, details: dict[str, Any]) -> dict[str, _Port]:
        return {
            name: _Port(each["dtype"], _fixed(each["shape_signature"]), *each["quantization"])
            for name, each in details.items()
        }


class MicroRunner(Runner):
    NAME, MODULE = "LiteRT Micro", "tflite_micro.python.tflite_micro.runtime"
    OWN_OP = b"TFLM_DECODE"

    def print_arena(self) -> None:
        """The interpreter has no other way to tell how much of the arena it needs."""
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
            ports[names[tensor]] = _Port(details["dtype"], _fixed(details["shape"]), *affine)
        return ports


class OnnxRunner(Runner):
    NAME, MODULE = "ONNX Runtime", "onnxruntime"

    def _load(self) -> None:
        self._session = self._open(self._path)
        self._inputs = {}
        for each in self._session.get_inputs():
            kind = each.type.removeprefix("tensor(").removesuffix(")")
            dtype = {"float": "float32", "string": "bytes"}.get(kind, kind)
            self._inputs[each.name] = _Port(dtype, _fixed(each.shape))

    def _call(self, inputs: Arrays) -> Arrays:
        names = [each.name for each in self._session.get_outputs()]
        outputs = self._session.run(names, self._decoded_text(inputs))
        return {
            name: np.char.encode(y.astype(str)) if y.dtype == object else y
            for name, y in zip(names, outputs, strict=True)
        }

    def _all_tensors(self, inputs: Arrays) -> Iterator[np.ndarray]:
        import onnx

        model = onnx.load(self._path)
        names = {name for node in model.graph.node for name in node.output if name}
        names -= {each.name for each in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        outputs = self._open(model.SerializeToString()).run(None, self._decoded_text(inputs))
        return (each for each in outputs if isinstance(each, np.ndarray))

    def _open(self, model: str | bytes) -> Any:
        options = self._library.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # Its exceptions say the same as its log.
        return self._library.InferenceSession(model, options, ["CPUExecutionProvider"])

    def _decoded_text(self, inputs: Arrays) -> Arrays:
        """ONNX's strings are text, where TensorFlow's are bytes."""
        return {
            name: np.char.decode(x).astype(object) if x.dtype.kind == "S" else x
            for name, x in inputs.items()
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
        self._serve = self._loaded.signatures["serving_default"]
        self._inputs = {
            name: _Port(spec.dtype.as_numpy_dtype, _fixed(spec.shape.as_list()))
            for name, spec in self._serve.structured_input_signature[1].items()
        }

    def _call(self, inputs: Arrays) -> Arrays:
        tf = self._library
        outputs = self._serve(**{name: tf.constant(x) for name, x in inputs.items()})
        return {
            name: np.asarray(tf.cast(y, "float32") if y.dtype == tf.bfloat16 else y)
            for name, y in outputs.items()
        }


def _length(inputs: Arrays) -> int:
    return next((len(x) for x in inputs.values() if x.ndim), 1)


def _fixed(shape: Any) -> int | None:
    """The batch size of this shape, if it has one. Each runtime marks an open one in its way."""
    is_fixed = len(shape) and isinstance(shape[0], int | np.integer) and shape[0] > 0
    return int(shape[0]) if is_fixed else None


def _memory(field: str) -> int | None:
    """This process's resident bytes: now ("VmRSS") or at most ("VmHWM"). Only Linux tells."""
    if sys.platform != "linux":
        return None
    found = re.search(rf"{field}:\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else None
