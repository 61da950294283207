"""What `weightbook kernels` runs: it compares each kernel with NumPy, and times it."""
