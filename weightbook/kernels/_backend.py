"""The user's choice between Triton and XLA, and the reasons why Triton may be unable to run."""

import dataclasses
import functools
import os
import sys

from packaging.version import Version

ENVIRONMENT_VARIABLE = "WEIGHTBOOK_KERNELS"

_BACKENDS = "auto", "triton", "xla"
# The compute capabilities that the kernels are compiled for: those of a V100, a T4 and an A100. The
# driver assembles the code for any later GPU.
_ARCHITECTURES = (7, 0), (7, 5), (8, 0)
# The oldest version that the kernels have been checked with.
_MIN_TRITON = 3, 6
# Importing Triton after TensorFlow 2.20 or 2.21 crashes the process.
_MIN_TENSORFLOW = 2, 22

_chosen: str | None = None


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, ...] | None  # CUDA's compute capability. Other makers' GPUs have none.


def set_backend(backend: str | None) -> None:
    """Chooses how the kernels run from now on. A function that is already traced stays as it is.

    >>> wb.kernels.set_backend("xla")
    >>> print(wb.kernels.nearest_centroid([0.9], [0.0, 1.0]).numpy())
    [1]
    >>> wb.kernels.set_backend(None)
    >>> wb.kernels.set_backend("cuda")
    Traceback (most recent call last):
    ValueError: backend must be one of auto, triton, xla; got 'cuda'.

    Args:
        backend: "auto" for Triton on a GPU and XLA elsewhere; "xla"; "triton", which is an
            error where Triton cannot run; or None for the environment variable
            WEIGHTBOOK_KERNELS, whose default is "auto".
    """
    global _chosen
    _chosen = None if backend is None else _checked(backend, "backend")


def setting() -> str:
    """The backend that the user asked for: "auto", "triton" or "xla"."""
    from_environment = os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower() or "auto"
    return _chosen or _checked(from_environment, ENVIRONMENT_VARIABLE)


def why_triton_cannot_run(gpus: tuple[Gpu, ...]) -> str | None:
    """The reason, worded to follow "because", or None if Triton can run on all of these GPUs."""
    if not gpus:
        return "there is no GPU"
    for gpu in gpus:
        if gpu.capability is None:
            return f"{gpu.name} is not an NVIDIA GPU"
        if gpu.capability < _ARCHITECTURES[0]:
            found, needed = _dotted(gpu.capability), _dotted(_ARCHITECTURES[0])
            return (
                f"{gpu.name} has compute capability {found}, and the Triton kernels need {needed}"
            )
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET is set"
    return why_triton_cannot_load()


def architecture(gpus: tuple[Gpu, ...]) -> int:
    """The newest one that all of these GPUs can run, as in "sm_80". Triton must support them."""
    oldest = min(gpu.capability or () for gpu in gpus)
    return max(10 * major + minor for major, minor in _ARCHITECTURES if (major, minor) <= oldest)


@functools.cache
def why_triton_cannot_load() -> str | None:
    """Imports Triton if that is safe. Nothing else may import it until this has returned None."""
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow and Version(tensorflow.__version__).release < _MIN_TENSORFLOW:
        return (
            f"Triton needs TensorFlow {_dotted(_MIN_TENSORFLOW)} or later, "
            f"and this is {tensorflow.__version__}"
        )
    remedy = "install weightbook's extra `gpu`"
    try:
        import triton
    except ImportError as error:
        return f"Triton cannot be imported ({error}); {remedy}"
    if Version(triton.__version__).release < _MIN_TRITON:
        return f"Triton {triton.__version__} is older than {_dotted(_MIN_TRITON)}; {remedy}"
    return None


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _checked(backend: str, name: str) -> str:
    if backend not in _BACKENDS:
        raise ValueError(f"{name} must be one of {', '.join(_BACKENDS)}; got {backend!r}.")
    return backend
