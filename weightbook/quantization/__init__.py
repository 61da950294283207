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
