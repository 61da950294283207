"""Each test fails if TensorFlow moves a private name that `tf_functions` uses."""

import tensorflow as tf

from tests import helpers
from weightbook._compat import tf_functions


@helpers.quick
class TfFunctionsTest(tf.test.TestCase):
    def test_call_module(self):
        text = """module { func.func public @main(%x: tensor<f32>) -> tensor<f32> {
            %y = stablehlo.negate %x : tensor<f32>
            return %y : tensor<f32> } }"""

        @tf.function(jit_compile=True)
        def negate(x):
            return tf_functions.call_module(text, [x], [tf.TensorSpec([])], ["CPU"])

        with tf.device("CPU:0"):
            self.assertAllEqual(negate(tf.constant(2.0)), [-2])

    def test_forget_jit_compile(self):
        folder, root = self.get_temp_dir(), tf.Module()
        # XLA has no strings.
        upper = tf.function(lambda x: tf.strings.upper(x), jit_compile=True)
        root.f = tf.function(lambda x: upper(x), [tf.TensorSpec([], tf.string)])
        tf.saved_model.save(root, folder)
        with self.assertRaises(tf.errors.InvalidArgumentError):
            tf.saved_model.load(folder).f("a")
        tf_functions.forget_jit_compile(folder)
        self.assertEqual(tf.saved_model.load(folder).f("a"), b"A")

    def test_an_op_can_get_a_later_tensor_as_its_input(self):
        @tf.function
        def late(x):
            early = tf.identity(tf.constant(0))
            tf_functions.replace_input(early.op, x + 1)
            return early

        self.assertEqual(late(tf.constant(2)), 3)

    def test_is_compiled(self):
        def nested():
            return tf.function(tf_functions.is_compiled, autograph=False)()

        for compiled in False, True:
            self.assertEqual(tf.function(nested, jit_compile=compiled)(), compiled)

    def test_is_saving(self):
        seen, root = [], tf.Module()
        root.f = tf.function(lambda: seen.append(tf_functions.is_saving()), [])
        root.f()
        tf.saved_model.save(root, self.get_temp_dir())
        self.assertEqual(seen[:2], [False, True])


if __name__ == "__main__":
    tf.test.main()
