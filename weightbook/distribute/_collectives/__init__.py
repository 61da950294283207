"""Horovod's collectives, built on TensorFlow's collective ops.

`allreduce` and `transfer` hold the public functions and their gradients. `reduction` and `rows` do
the work, `rendezvous` checks that all replicas made the same call, and `collective_ops` sends.
`plain_data` turns Python values into bytes, and `exchange` is the dynamic tables' own all-to-all.
"""
