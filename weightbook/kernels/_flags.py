"""Flags that change how the kernels run inside a `with` block, for the current thread only."""

from weightbook._base.flags import Flag

# Keeps Triton kernels out of the graphs that are traced, which are to run on other machines.
portable = Flag("portable")
# Runs the kernels op by op, for work that is done once and would not repay any compilation.
uncompiled = Flag("uncompiled")
