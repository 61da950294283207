"""Joins the other ranks as a Horovod script may: after its first use of TensorFlow."""

import os
import sys

import tensorflow as tf

import weightbook.horovod.tensorflow as hvd

CREATED_BEFORE_INIT = tf.Variable(1.0)
hvd.init()
RANK, SIZE = hvd.rank(), hvd.size()


def own(array):
    """This rank's part of a global batch."""
    return array[RANK::SIZE]


def main():
    xml_file = os.path.join(os.environ["SHARED"], f"results-{RANK}.xml")
    # After a failure the ranks are out of step, so they stop at the first.
    tf.test.main([*sys.argv, f"--xml_output_file={xml_file}", "--", "--failfast"])
