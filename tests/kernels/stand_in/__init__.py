"""A fake CUDA driver, which lets TensorFlow and JAX see GPUs where there are none. See `driver.c`.

`environment` gives the variables that make a process load it. Inside that process, `Launches`
catches each launch of one of our kernels, and runs it in Triton's interpreter.
"""

import contextlib
import ctypes
import dataclasses
import importlib.util
import os
import pathlib
import pickle
import re
import subprocess
import sys
import threading

_HERE = pathlib.Path(__file__).parent
_LIBRARIES = (
    *("cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cufft.so.11", "cusolver.so.11"),
    *("cusparse.so.12", "cudnn.so.9", "nvidia-ml.so.1"),
)
NVIDIA = pathlib.Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia"


def environment(directory, devices=1, capability=80):
    """Builds the driver in `directory`, and gives the variables that make a process load it."""
    driver = directory / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", driver, _HERE / "driver.c"], check=True)
    for library in _LIBRARIES:
        (directory / f"lib{library}").symlink_to(driver)
    # XLA compiles its own kernels before it launches any, with the tools that Triton ships.
    (directory / "bin").mkdir()
    (directory / "bin" / "ptxas").symlink_to(NVIDIA / "bin" / "ptxas")
    (directory / "nvvm").mkdir()
    (directory / "nvvm" / "libdevice").symlink_to(NVIDIA / "lib")
    with open(directory / "memory", "wb") as memory:
        memory.truncate(8 * 2**30)
    flags = "autotune_level=0", "enable_command_buffer=", f"cuda_data_dir={directory}"
    return {
        "LD_LIBRARY_PATH": os.pathsep.join([str(directory), os.environ.get("LD_LIBRARY_PATH", "")]),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "STAND_IN_DEVICES": str(devices),
        "STAND_IN_CAPABILITY": str(capability),
        "STAND_IN_MEMORY": str(directory / "memory"),
        "XLA_FLAGS": " ".join(f"--xla_gpu_{flag}" for flag in flags),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "TESTS_IMPORT": "jax",
    }


@dataclasses.dataclass
class Launch:
    name: str
    device: int
    grid: tuple
    buffers: dict  # The address of each, by the name of its parameter.
    sizes: list


class Launches(list):
    """Hands each launch of one of our kernels to the interpreter, and keeps a record of it."""

    def __init__(self):
        from weightbook.kernels._triton import ptx

        self.faults, self._known, self._lock = [], {}, threading.Lock()
        self.broken_device = None  # It takes each launch, and computes nothing.
        self._capability = int(os.environ["STAND_IN_CAPABILITY"])
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._interpreter = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.device"],
            env={**os.environ, "TRITON_INTERPRET": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        compile_kernel = ptx.compiled

        def compiled(kernel, types, architecture):
            result = compile_kernel(kernel, types, architecture)
            self._known[result.name] = kernel, types, ptx.pointer_names(kernel), result
            return result

        ptx.compiled = compiled
        text, words = ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint)
        pointers = ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))
        self._hook = ctypes.CFUNCTYPE(None, text, text, ctypes.c_int, words, pointers)(self._run)
        address = ctypes.cast(self._hook, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._driver, "on_launch").value = address

    @property
    def bytes_to_host(self):
        return ctypes.c_long.in_dll(self._driver, "bytes_to_host").value

    @property
    def bytes_to_each_device(self):
        devices = int(os.environ["STAND_IN_DEVICES"])
        return (ctypes.c_long * devices).in_dll(self._driver, "bytes_to_device")[:]

    @contextlib.contextmanager
    def failing(self, step, code):
        """Our kernels get this CUDA error at their "load" or their "launch"."""
        error = ctypes.c_int.in_dll(self._driver, f"{step}_error")
        error.value = code
        try:
            yield
        finally:
            error.value = 0

    def _run(self, name, image, device, sizes, arguments):
        kernel, types, names, compiled = self._known[name.decode()]
        addresses = [arguments[i][0] for i in range(len(types))]
        if image.decode() != compiled.ptx:
            self.faults.append(f"{name} is not the PTX that was compiled")
        if int(re.search(r"\.target sm_(\d+)", compiled.ptx)[1]) > self._capability:
            self.faults.append(f"{name} is for a later GPU")
        if sizes[3:7] != [compiled.threads, 1, 1, compiled.shared_bytes]:
            self.faults.append(f"{name} has the threads and shared memory {sizes[3:7]}")
        if any(address % 16 for address in addresses):
            self.faults.append(f"{name} has a buffer that is not aligned")
        vector = (ctypes.c_int64 * 5).from_address(addresses[0])[:]
        buffers = dict(zip(names, addresses, strict=True))
        self.append(
            Launch(kernel.name, device, tuple(sizes[:3]), buffers, vector[: vector.index(-1)])
        )
        if device == self.broken_device:
            return
        start = ctypes.c_uint64.in_dll(self._driver, "arena").value
        with self._lock:
            request = kernel, sizes[:3], [address - start for address in addresses], types
            self._interpreter.stdin.write(pickle.dumps(request))
            self._interpreter.stdin.flush()
            if self._interpreter.stdout.readline() != b"done\n":
                self.faults.append(f"{name} failed in the interpreter")
