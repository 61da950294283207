"""Quantization-aware training, with the names and arguments of `tfmot.quantization.keras`."""

from weightbook.quantization import quantizers
from weightbook.quantization._annotation import quantize_annotate_layer, quantize_annotate_model
from weightbook.quantization._custom import QuantizeConfig
from weightbook.quantization._quantize import (
    quantize_apply,
    quantize_model,
    quantize_scope,
    strip_clustering_cqat,
    strip_quantization,
)
from weightbook.quantization._schemes import (
    Default8BitClusterPreserveQuantizeScheme,
    Default8BitPrunePreserveQuantizeScheme,
    Default8BitQuantizeScheme,
    DefaultNBitQuantizeScheme,
)
from weightbook.quantization._wrapper import bits

# isort: split
# Not public: for the exporters.
from weightbook.quantization._activations.ranges import ranges_times as ranges_times
from weightbook.quantization._record import check_record as check_record
from weightbook.quantization._record import check_recordable as check_recordable
from weightbook.quantization._record import record_of as record_of
from weightbook.quantization._record import restore_ranges as restore_ranges
from weightbook.quantization._record import wrap_from_record as wrap_from_record
from weightbook.quantization._weight import QuantizedWeight as QuantizedWeight
from weightbook.quantization._wrapper import has_learned_ranges as has_learned_ranges

__all__ = [
    "Default8BitClusterPreserveQuantizeScheme",
    "Default8BitPrunePreserveQuantizeScheme",
    "Default8BitQuantizeScheme",
    "DefaultNBitQuantizeScheme",
    "QuantizeConfig",
    "bits",
    "quantize_annotate_layer",
    "quantize_annotate_model",
    "quantize_apply",
    "quantize_model",
    "quantize_scope",
    "quantizers",
    "strip_clustering_cqat",
    "strip_quantization",
]
