"""Finds the workers' addresses, before TensorFlow connects them.

`cluster` is the way in. Unless TF_CONFIG lists the addresses, `launchers` reads what mpirun, srun
or torchrun has set, and the workers then tell each other their addresses in `address_exchange`.
"""
