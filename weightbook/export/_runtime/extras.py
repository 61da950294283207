"""The optional packages that each runtime needs."""

import importlib.util

# For each runtime, which is also the name of its extra: the modules, and the packages they are in.
_PACKAGES = {
    "litert": {"ai_edge_litert": "ai-edge-litert"},
    "micro": {"ai_edge_litert": "ai-edge-litert", "tflite_micro": "tflite-micro"},
    "onnx": {"onnx": "onnx", "onnxruntime": "onnxruntime", "tf2onnx": "tf2onnx"},
}


def missing_packages(runtime: str) -> list[str]:
    modules = _PACKAGES[runtime]
    return [modules[name] for name in modules if importlib.util.find_spec(name) is None]


def check_installed(runtime: str) -> None:
    if missing := missing_packages(runtime):
        raise ImportError(f"This file needs the extra `{runtime}`: pip install {' '.join(missing)}")
