"""The schemes that `quantize_apply` takes."""

from weightbook._base import arguments
from weightbook.quantization._settings import parse_bits


class DefaultNBitQuantizeScheme:
    """Weights of 8, 4 or 2 bits, and activations of 8. Zeros and clusters are kept.

    >>> annotated = wb.quantization.quantize_annotate_model(model)
    >>> scheme = wb.quantization.DefaultNBitQuantizeScheme(disable_per_axis=True, num_bits_weight=2)
    >>> aware = wb.quantization.quantize_apply(annotated, scheme)
    >>> len(np.unique(wb.quantization.strip_quantization(aware).get_layer("hidden").kernel))
    3

    Args:
        disable_per_axis: Give a weight one scale, once its BatchNorm is folded in, and not one for
            each channel. Some accelerators need that. A clustered weight has a scale for each
            codebook in any case.
        num_bits_weight: 8, 4 or 2.
        num_bits_activation: Only 8.
    """

    def __init__(
        self, disable_per_axis: bool = False, num_bits_weight: int = 8, num_bits_activation: int = 8
    ) -> None:
        self.disable_per_axis = arguments.flag("disable_per_axis", disable_per_axis)
        self.num_bits_weight = parse_bits("num_bits_weight", num_bits_weight)
        if num_bits_activation != 8:
            raise ValueError(
                f"num_bits_activation must be 8, as in an int8 file; got {num_bits_activation!r}. "
                "To try another width, give a layer a QuantizeConfig."
            )


class Default8BitQuantizeScheme(DefaultNBitQuantizeScheme):
    """The default: weights and activations of 8 bits.

    >>> wb.quantization.Default8BitQuantizeScheme().num_bits_weight
    8
    """

    def __init__(self, disable_per_axis: bool = False) -> None:
        super().__init__(disable_per_axis)


class Default8BitPrunePreserveQuantizeScheme(Default8BitQuantizeScheme):
    """tfmot's name for keeping zeros, which every scheme does here.

    >>> scheme = wb.quantization.Default8BitPrunePreserveQuantizeScheme()
    >>> annotated = wb.quantization.quantize_annotate_model(model)
    >>> aware = wb.quantization.quantize_apply(annotated, scheme)
    """


class Default8BitClusterPreserveQuantizeScheme(Default8BitQuantizeScheme):
    """tfmot's name for keeping clusters, which every scheme does here.

    >>> scheme = wb.quantization.Default8BitClusterPreserveQuantizeScheme(preserve_sparsity=True)
    >>> annotated = wb.quantization.quantize_annotate_model(model)
    >>> aware = wb.quantization.quantize_apply(annotated, scheme)

    Args:
        preserve_sparsity: Has no effect. A pruned weight keeps its zeros.
    """

    def __init__(self, preserve_sparsity: bool = True) -> None:
        arguments.flag("preserve_sparsity", preserve_sparsity)
        super().__init__()
