"""Small files from clustered models.

Each exporter takes a clustered model, from one device or any strategy, or a model
that was stripped after clustering.
"""

# Each format is one module or folder here. To add one, start from _checkpoint.py, the shortest:
# it takes the weights from `_reading.read`, and writes them. A format that holds a graph also
# traces the model with `_serving`, and decodes by giving `_codebooks.decode_in_graph` the
# operators of its runtime, as `_TensorFlowOps` in _saved_model.py does.
from weightbook.export._checkpoint import restore_checkpoint, save_checkpoint
from weightbook.export._packed.loading import load_packed
from weightbook.export._packed.saving import save_packed
from weightbook.export._runtime.report import Report, WeightReport
from weightbook.export._runtime_files import save_litert, save_onnx
from weightbook.export._saved_model import save_saved_model

# isort: split
# Not public: for the packages above this one.
from weightbook.export._keras_file import save_stripped as save_stripped
from weightbook.export._keras_file import with_own_members as with_own_members
from weightbook.export._opening import InChild as InChild
from weightbook.export._opening import InKeras as InKeras
from weightbook.export._opening import made_up_inputs as made_up_inputs
from weightbook.export._opening import opened as opened
from weightbook.export._packed.sizes import LONGEST_NUMBER as LONGEST_NUMBER
from weightbook.export._packed.sizes import SizeBound as SizeBound
from weightbook.export._packed.sizes import dense_bytes as dense_bytes
from weightbook.export._packed.sizes import packed_bytes as packed_bytes
from weightbook.export._reading import check_no_table as check_no_table
from weightbook.export._reading import summary_of_model as summary_of_model
from weightbook.export._runtime.target import Target as Target
from weightbook.export._runtime_files import float_file as float_file
from weightbook.export._runtime_files import recipe_for as recipe_for
from weightbook.export._runtime_files import runtime_bytes as runtime_bytes
from weightbook.export._runtime_files import save_for_target as save_for_target
from weightbook.export._targets import target_named as target_named
from weightbook.export._targets import target_of_file as target_of_file

__all__ = [
    "Report",
    "WeightReport",
    "load_packed",
    "restore_checkpoint",
    "save_checkpoint",
    "save_litert",
    "save_onnx",
    "save_packed",
    "save_saved_model",
]
