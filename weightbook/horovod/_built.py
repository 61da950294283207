"""Horovod's questions about how it was built. Here that depends on TensorFlow's build alone."""

import tensorflow as tf

__all__ = [
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rocm_built",
]


def cuda_built() -> bool:
    """Whether this TensorFlow has CUDA, and with it NCCL.

    >>> hvd.cuda_built() == hvd.nccl_built() == tf.test.is_built_with_cuda()
    True
    """
    return tf.test.is_built_with_cuda()


def rocm_built() -> bool:
    """Whether this TensorFlow has ROCm.

    >>> hvd.rocm_built()
    False
    """
    return tf.test.is_built_with_rocm()


def mpi_built() -> bool:
    """False. TensorFlow carries the messages, and no MPI, Gloo, oneCCL or DDL does.

    >>> hvd.mpi_built(), hvd.gloo_enabled()
    (False, False)
    """
    return False


nccl_built = cuda_built
mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = ccl_built = ddl_built = mpi_built
