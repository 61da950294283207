"""Dynamic tables in the checkpoints of `tf.train.Checkpoint`."""
