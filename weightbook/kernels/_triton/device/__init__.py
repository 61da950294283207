"""The code that runs on the GPU.

A kernel runs as a grid of programs, which is Triton's word for CUDA's thread blocks. Arguments in
capitals are constants, and each combination of them is compiled separately. Sizes that may change
from call to call come in the first argument, `sizes`.
"""
