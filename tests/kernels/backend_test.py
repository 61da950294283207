"""The choice between Triton and XLA, and the command that reports it."""

import contextlib
import io
import os
import threading
import types
import warnings
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from weightbook import kernels
from weightbook._base import flags
from weightbook.cli import _kernels as command
from weightbook.kernels import _backend, _dispatch
from weightbook.kernels._selfcheck import problems as checked_problems
from weightbook.kernels._selfcheck.runner import SelfCheck


@helpers.quick
class SettingTest(tf.test.TestCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(kernels.set_backend, None)

    def test_triton_cannot_be_forced_without_a_gpu(self):
        with mock.patch.object(tf.config, "get_visible_devices", return_value=[]):
            kernels.set_backend("triton")
            with self.assertRaisesRegex(ValueError, "there is no GPU. Set it to auto"):
                kernels.nearest_centroid([1.0], [1.0])

    def test_unknown_backends(self):
        with self.assertRaisesRegex(ValueError, "backend must be one of auto, triton, xla"):
            kernels.set_backend("cuda")
        with (
            mock.patch.dict(os.environ, WEIGHTBOOK_KERNELS="cuda"),
            self.assertRaisesRegex(ValueError, "WEIGHTBOOK_KERNELS must be"),
        ):
            kernels.nearest_centroid([1.0], [1.0])


@helpers.quick
class VersionsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        for forget in _backend.why_triton_cannot_load.cache_clear, _dispatch._has_warned.clear:
            forget()
            self.addCleanup(forget)
        self.enter_context(mock.patch.dict(os.environ, WEIGHTBOOK_KERNELS="auto"))

    def install(self, tensorflow, triton):
        """Pretends to have these versions. If `triton` is None, importing it fails the test."""
        self.enter_context(mock.patch.object(tf, "__version__", tensorflow))
        real_import = __import__

        def fake_import(name, *args, **kwargs):
            if name.partition(".")[0] != "triton":
                return real_import(name, *args, **kwargs)
            self.assertIsNotNone(triton, "Triton was imported.")
            return types.SimpleNamespace(__version__=triton)

        self.enter_context(mock.patch("builtins.__import__", fake_import))

    @parameterized.parameters("2.19.1", "2.20.0", "2.21.0-rc1")
    def test_an_old_tensorflow_uses_xla_on_a_gpu_and_never_imports_triton(self, version):
        self.install(version, triton=None)
        reason = f"Triton needs TensorFlow 2.22 or later, and this is {version}"
        with mock.patch.object(_dispatch, "gpus", return_value=(_backend.Gpu("A100", (8, 0)),)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                for _ in range(2):
                    self.assertEqual(kernels.nearest_centroid([0.9], [0.0, 1.0]).numpy(), [1])
            ours = [str(w.message) for w in caught if "weightbook" in str(w.message)]
            self.assertLen(ours, 1)
            self.assertIn(f"run in XLA, because {reason}.", ours[0])

            os.environ["WEIGHTBOOK_KERNELS"] = "triton"
            with self.assertRaisesRegex(ValueError, reason):
                kernels.nearest_centroid([0.9], [0.0, 1.0])

    def test_an_old_tensorflow_keeps_the_command_from_importing_triton(self):
        self.install("2.20.0", triton=None)
        with self.assertRaisesRegex(ImportError, "nothing to check: Triton needs TensorFlow 2.22"):
            command.run(check=True, benchmark=False, size=None)

    @parameterized.product(
        tensorflow=["2.22.0-rc0", "2.23.0-dev20270101", "2.100.0"], triton=["3.6.0+git1a", "3.10.0"]
    )
    def test_versions_that_are_new_enough(self, tensorflow, triton):
        self.install(tensorflow, triton)
        self.assertIsNone(_backend.why_triton_cannot_load())

    @parameterized.parameters(
        ([(7, 0)], 70), ([(7, 2)], 70), ([(9, 0), (7, 5)], 75), ([(8, 6)], 80), ([(12, 0)], 80)
    )
    def test_the_code_suits_the_oldest_gpu(self, capabilities, architecture):
        gpus = tuple(_backend.Gpu("", capability) for capability in capabilities)
        self.assertEqual(_backend.architecture(gpus), architecture)

    def test_an_old_triton(self):
        self.install("2.22.0", "3.5.1")
        self.assertStartsWith(_backend.why_triton_cannot_load(), "Triton 3.5.1 is older than 3.6")


@helpers.quick
class FlagsTest(parameterized.TestCase):
    def test_a_flag_holds_for_its_block_and_its_thread(self):
        seen = []

        def look():
            seen.append((flags.portable.is_set(), flags.uncompiled.is_set()))

        with self.assertRaises(KeyError), flags.portable():
            flags.uncompiled()(look)()
            look()
            thread = threading.Thread(target=look)
            thread.start()
            thread.join()
            raise KeyError
        look()
        self.assertEqual(seen, [(True, True), (True, False), (False, False), (False, False)])


class CommandTest(parameterized.TestCase):
    def test_importing_the_package_does_not_import_triton(self):
        script = (
            "import sys; from weightbook.kernels._selfcheck.runner import SelfCheck; "
            "SelfCheck(); print('triton' in sys.modules)"
        )
        output = helpers.python("-c", script, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
        self.assertEqual(output, "False\n")

    def test_a_wrong_result_is_shown_and_fails_the_command(self):
        problems = list(checked_problems.to_check())[:2]
        with (
            mock.patch.object(SelfCheck, "prepare_checks", return_value=problems),
            mock.patch.object(SelfCheck, "check", side_effect=[None, "3 values differ"]),
            contextlib.redirect_stdout(io.StringIO()) as output,
            self.assertRaisesRegex(ValueError, "1 of 2 checks failed"),
        ):
            command.run(check=True, benchmark=False, size=None)
        self.assertRegex(output.getvalue(), r"k=16 +ok\ngather_centroids.* WRONG: 3 values differ")

    def test_the_search_needs_a_gpu(self):
        with (
            mock.patch.object(tf.config, "get_visible_devices", return_value=[]),
            self.assertRaisesRegex(ValueError, "--search tunes the Triton kernels"),
        ):
            command.run(check=False, benchmark=True, size=None, search=True)

    def test_the_benchmark_on_a_cpu(self):
        env = {"WEIGHTBOOK_KERNELS": "xla", "CUDA_VISIBLE_DEVICES": ""}
        output = helpers.weightbook("kernels", "--benchmark", "--size", "100", env=env).stdout
        self.assertStartsWith(
            output, "The kernels run in XLA on the CPU, because WEIGHTBOOK_KERNELS"
        )
        self.assertRegex(output, r"centroid_gradient, k=256 per channel( +[\d.]+){4}%")


if __name__ == "__main__":
    tf.test.main()
