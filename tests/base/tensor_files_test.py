"""Named tensors in TensorFlow's checkpoint format."""

import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from weightbook._base import tensor_files


@helpers.quick
class TensorFilesTest(helpers.TestCase):
    def test_merged_parts_are_one_checkpoint_with_a_data_file_each(self):
        folder = helpers.temp_dir(self)
        first, second, whole = (str(folder / name) for name in ("first", "second", "whole"))
        tensor_files.save_tensors(first, {"numbers": np.arange(3), "text": b"abc"})
        tensor_files.save_tensors(second, {"half": tf.constant(0.5)})
        tensor_files.merge([first, second], whole)
        self.assertCountEqual(
            [path.name for path in folder.iterdir()],
            ["whole.index", "whole.data-00000-of-00002", "whole.data-00001-of-00002"],
        )
        self.assertEqual(tf.train.load_variable(whole, "text"), b"abc")
        self.assertAllEqual(tensor_files.load_tensor(whole, "numbers", tf.int64), [0, 1, 2])
        self.assertEqual(tensor_files.load_tensor(whole, "half", tf.float32), 0.5)


if __name__ == "__main__":
    absltest.main()
