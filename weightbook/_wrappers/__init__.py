"""The Keras layer and model that apply weight transforms, and how they are put on and taken off."""

from weightbook._wrappers.applying import set_input_shape, wrap_each
from weightbook._wrappers.copier import CopyError, copies, copy_layers, copy_with_values
from weightbook._wrappers.layer import (
    Wrapper,
    check_before,
    options_of,
    stage_of,
    transforms_in,
    transforms_of,
    wrap,
    wrappers,
)
from weightbook._wrappers.model import ModelWrapper
from weightbook._wrappers.narrowing import Narrowed
from weightbook._wrappers.stripping import strip
