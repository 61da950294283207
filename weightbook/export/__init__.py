"""Small files from clustered models.

Each exporter takes a clustered model, from one device or any strategy, or a model
that was stripped after clustering.
"""

# Each format is one module or folder here. To add one, start from _checkpoint.py, the shortest:
# it takes the weights from `_reading.read`, and writes them. A format that holds a graph also
# traces the model's `_endpoints`, and decodes by giving `_codebooks.decode_in_graph` the
# operators of its runtime, as `_TensorFlowOps` in _saved_model.py does.
from weightbook.export._checkpoint import restore_checkpoint, save_checkpoint
from weightbook.export._generator.saving import save_generator
from weightbook.export._packed.loading import load_packed
from weightbook.export._packed.saving import save_packed
from weightbook.export._runtime.report import Report, WeightReport
from weightbook.export._runtime_files import save_litert, save_onnx
from weightbook.export._saved_model import save_saved_model

__all__ = [
    "Report",
    "WeightReport",
    "load_packed",
    "restore_checkpoint",
    "save_checkpoint",
    "save_generator",
    "save_litert",
    "save_onnx",
    "save_packed",
    "save_saved_model",
]
