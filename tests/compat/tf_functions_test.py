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

    def test_called_graph(self):
        double = tf.function(lambda x: 2 * x, [tf.TensorSpec([None])])
        trace = tf.function(lambda x: double(x)).get_concrete_function(tf.TensorSpec([3]))
        (call,) = (op for op in trace.graph.get_operations() if op.type == "PartitionedCall")
        graph = tf_functions.called_graph(call, call.get_attr("f").name, [tf.TensorShape([3])])
        self.assertIn("Mul", [op.type for op in graph.get_operations()])

    def test_an_op_can_get_a_later_tensor_as_its_input(self):
        @tf.function
        def late(x):
            early = tf.identity(tf.constant(0))
            tf_functions.replace_input(early.op, x + 1)
            return early

        self.assertEqual(late(tf.constant(2)), 3)

    def test_a_graph_takes_ops_when_its_trace_ends(self):
        @tf.function(autograph=False)
        def late(x):
            def finish():
                with graph.as_default():
                    tf_functions.replace_input(early.op, x + 1)

            graph, early = tf.compat.v1.get_default_graph(), tf.identity(tf.constant(0))
            tf_functions.when_trace_ends(finish)
            return early

        self.assertEqual(late(tf.constant(2)), 3)

    def test_enclosing_graphs(self):
        inner = tf.function(lambda: len(tf_functions.enclosing_graphs()), autograph=False)
        self.assertEqual(tf.function(lambda: inner(), autograph=False)(), 2)
        self.assertEmpty(tf_functions.enclosing_graphs())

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
