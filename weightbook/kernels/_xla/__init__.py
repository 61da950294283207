"""Each job written in TensorFlow ops, for XLA to compile. They are tuned for a CPU."""
