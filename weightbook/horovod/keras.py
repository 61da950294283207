"""`horovod.keras`, which under Keras 3 is the same as `horovod.tensorflow.keras`."""

from weightbook.horovod.tensorflow.keras import *  # noqa: F403
from weightbook.horovod.tensorflow.keras import __all__ as __all__
from weightbook.horovod.tensorflow.keras import __getattr__ as __getattr__
