"""Refuses the parts of Horovod that weightbook does not have, each with what to do instead."""

from typing import Any

_ELASTIC = "Elastic training is not supported. Restart all ranks from a checkpoint instead."
_PROCESS_SETS = "Process sets are not supported: every rank takes part in every collective."
_TIMELINE = "Horovod's timeline is not supported. Use TensorFlow's profiler."
_TENSORFLOW_1 = "TensorFlow 1's sessions are not supported. Use {} eagerly."
_LAUNCH = "Start the script with `weightbook launch`, mpirun, srun or torchrun instead."
_REASONS = {
    "elastic": _ELASTIC,
    "ProcessSet": _PROCESS_SETS,
    "add_process_set": _PROCESS_SETS,
    "remove_process_set": _PROCESS_SETS,
    "process_set_included_op": _PROCESS_SETS,
    "join": "Every rank must make the same calls, so give each the same number of batches.",
    "start_timeline": _TIMELINE,
    "stop_timeline": _TIMELINE,
    "BroadcastGlobalVariablesHook": _TENSORFLOW_1.format("broadcast_variables"),
    "broadcast_global_variables": _TENSORFLOW_1.format("broadcast_variables"),
    "broadcast_object_fn": _TENSORFLOW_1.format("broadcast_object"),
    "data": "The data service is not supported. Give each rank `dataset.shard(size(), rank())`.",
    "run": _LAUNCH,
    "ray": _LAUNCH,
    "spark": _LAUNCH,
}


class _UnsupportedNameError(NotImplementedError, AttributeError):
    """It is an AttributeError too, so that `hasattr` is False."""


def error_for(module: str, name: str) -> AttributeError:
    """What a module's `__getattr__` raises."""
    if name in _REASONS:
        return _UnsupportedNameError(f"weightbook has no hvd.{name}. {_REASONS[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")


def refuse_process_sets(argument: str, value: Any) -> None:
    raise NotImplementedError(f"{_PROCESS_SETS} Leave out {argument}; got {value!r}.")
