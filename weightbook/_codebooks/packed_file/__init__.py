"""The bytes of a packed file, as docs/packed-format.md describes them. It needs no TensorFlow.

safetensors is imported inside the functions that use it. `weightbook kernels` imports this
package too, and must run from a clone on a GPU machine that has little more than JAX and Triton.
"""
