"""Each job as Triton kernels, and the ways to launch them.

`jobs` plans the launches, and `device` holds the code that runs on the GPU. `custom_call` launches
it from TensorFlow, once `ptx` has compiled it, and `interpreter` runs it without a GPU.

Only `custom_call` imports TensorFlow. `jobs`, and all that it imports, need no Triton.
"""
