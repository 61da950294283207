"""Checks and times the kernels on this machine, from TensorFlow or else from JAX."""

import importlib
import importlib.util
import os
from typing import Any

import numpy as np

from weightbook.kernels import _backend
from weightbook.kernels._selfcheck import problems, timing
from weightbook.kernels._triton import jobs


class SelfCheck:
    """Finds out how the kernels run here, and offers checks and timings of them.

    Attributes:
        device: The names of the GPUs, or "the CPU".
        framework: The name and version of what launches the kernels, or None.
        backend: "Triton" or "XLA", whichever a model would use.
        reason: Why it would, worded to follow "because".
        can_run_triton: Whether Triton can run on the device, whatever the user's setting.
        default_size: The number of weights to time, unless the user gives one.
    """

    def __init__(self) -> None:
        # The module `on_tensorflow` or `on_jax`. They have the same functions.
        self._driver: Any = None
        if name := next(filter(importlib.util.find_spec, ["tensorflow", "jax"]), None):
            self._driver = importlib.import_module(f"{__package__}.on_{name}")
        gpus = self._driver.gpus() if self._driver else ()
        self.device = ", ".join(dict.fromkeys(gpu.name for gpu in gpus)) or "the CPU"
        self.framework = self._driver.NAME if self._driver else None
        # On a GPU, the weights must be several times the size of its L2 cache.
        self.default_size = 2**26 if gpus else 2**22

        setting, why_not = _backend.setting(), _backend.why_triton_cannot_run(gpus)
        variable = _backend.ENVIRONMENT_VARIABLE
        if setting == "triton" and why_not:
            raise ValueError(f"{variable} is triton, but {why_not}. Set it to auto.")
        self.can_run_triton = not why_not
        why_xla = f"{variable} is xla" if setting == "xla" else why_not
        self.backend, self.reason = ("XLA", why_xla) if why_xla else ("Triton", "it supports them")

    def prepare_checks(self) -> list[problems.Problem]:
        """Gives the problems for `check`. Without a usable GPU, turns on Triton's interpreter."""
        if self.can_run_triton:
            return [*problems.to_check(), *problems.to_check_on_a_gpu()]
        os.environ["TRITON_INTERPRET"] = "1"
        if reason := _backend.why_triton_cannot_load():
            raise ImportError(f"There is nothing to check: {reason}.")
        return list(problems.to_check())

    def check(self, problem: problems.Problem) -> str | None:
        """Says how Triton's results differ from NumPy's, or gives None if they do not."""
        if self.can_run_triton:
            results = self._driver.prepare(problem, "triton")()
        else:
            from weightbook.kernels._triton import interpreter  # It imports Triton.

            results = getattr(jobs, problem.job)(interpreter, *problem.operands, **problem.options)
        return problem.mismatch([np.asarray(result) for result in results])

    def prepare_benchmark(self, size: int) -> timing.Benchmark:
        """A benchmark of each backend that can run here, on about `size` weights."""
        if self._driver is None:
            raise ImportError("The benchmark needs TensorFlow or JAX. Install one of them.")
        backends = ["Triton", "XLA"] if self.can_run_triton else ["XLA"]
        return timing.Benchmark(self._driver, backends, size)
