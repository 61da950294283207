"""Each test fails if TensorFlow moves or changes a private method that `tf_collectives` calls.

The methods are mocked with their real signatures: an abort cannot be undone, and messages need a
cluster. tests/distribute has real workers that use them.
"""

from unittest import mock

import tensorflow as tf

from tests import helpers
from weightbook._compat import tf_collectives


@helpers.quick
class TfCollectivesTest(helpers.TestCase):
    def mocked(self, name):
        context = tf_collectives.context.context()
        return self.enter_context(mock.patch.object(context, name, autospec=True))

    def test_a_function_runs_just_before_tensorflow_starts(self):
        runtime, started = tf_collectives.context.Context(), []
        with mock.patch.object(tf_collectives.context, "context", return_value=runtime):
            tf_collectives.before_starting_alone(
                lambda: started.append(tf_collectives.started_alone())
            )
            self.assertEmpty(started)
            for _ in range(2):
                runtime.list_logical_devices()
            self.assertEqual((started, tf_collectives.started_alone()), ([False], True))

    def test_abort_collectives(self):
        abort = self.mocked("abort_collective_ops")
        tf_collectives.abort_collectives("too late")
        abort.assert_called_once_with(code=tf.errors.DEADLINE_EXCEEDED, message="too late")

    def test_post_message(self):
        post = self.mocked("set_config_key_value")
        tf_collectives.post_message("write", "done")
        post.assert_called_once_with(key="write", value="done")

    def test_wait_for_message(self):
        wait = self.mocked("get_config_key_value")
        self.assertIs(tf_collectives.wait_for_message("write", 1.5), wait.return_value)
        wait.assert_called_once_with(key="write", timeout_in_ms=1500)


if __name__ == "__main__":
    tf.test.main()
