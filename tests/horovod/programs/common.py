"""Joins the other ranks as a Horovod script may: after its first use of TensorFlow."""

import tensorflow as tf

import weightbook.horovod.tensorflow as hvd

CREATED_BEFORE_INIT = tf.Variable(1.0)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()


def own(array):
    """This rank's part of a global batch."""
    return array[RANK::SIZE]
