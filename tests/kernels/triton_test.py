"""The Triton kernels without a GPU: interpreted, compiled and assembled."""

import re
import subprocess

from absl.testing import absltest, parameterized

from tests import helpers, suites
from tests.kernels import support
from weightbook.kernels._selfcheck import launches, problems

support.skip_on_old_tensorflow()

from tests.kernels import stand_in  # noqa: E402
from weightbook.kernels._triton import ptx  # noqa: E402

_WITHOUT_TENSORFLOW = """
import sys, _weightbook_main
sys.modules["tensorflow"] = sys.modules["keras"] = None
sys.exit(_weightbook_main.main(sys.argv[1:]))
"""


def versions(every):
    """The kernels that these problems launch, each with the types of its pointers."""
    made = [launch for problem in every for launch in launches.of(problem)]
    return list({(x.call.kernel, ptx.pointer_types(x.call, x.operands)): None for x in made})


class InterpreterTest(absltest.TestCase):
    def test_the_command_checks_and_times_without_tensorflow(self):
        flags = "--check", "--benchmark", "--size=4096"
        env = {"TESTS_IMPORT": "jax"}
        output = helpers.python("-c", _WITHOUT_TENSORFLOW, "kernels", *flags, env=env).stdout
        self.assertStartsWith(output, "The kernels run in XLA on the CPU, because there is no GPU.")
        self.assertIn("in Triton's interpreter and not on a GPU", output)
        self.assertIn(f"All {len(list(problems.to_check()))} checks passed.", output)
        self.assertIn("4,096 float32 weights on the CPU, from JAX", output)
        self.assertLen(re.findall(r"\d%$", output, re.MULTILINE), len(list(problems.to_time(4))))


class EdgeCasesTest(suites.Suite, tests=suites.tests_in("tests.kernels.interpreter_cases")):
    @classmethod
    def environment(cls, folder):
        return {"TRITON_INTERPRET": "1"}


class CompilerTest(parameterized.TestCase):
    def assemble(self, compiled, target):
        source = helpers.temp_dir(self) / "kernel.ptx"
        source.write_text(compiled.ptx)
        command = stand_in.NVIDIA / "bin" / "ptxas", "-v", f"-arch={target}", source.name
        result = subprocess.run(command, cwd=source.parent, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn(f"Function properties for {compiled.name}", result.stderr)
        self.assertEqual(set(re.findall(r"(\d+) bytes spill", result.stderr)), {"0"}, compiled.name)

    def test_every_version_assembles_with_no_spill_and_takes_the_calls_buffers(self):
        every = versions([*problems.to_check(), *problems.to_time(2**18)])
        self.assertLen({kernel.name for kernel, _ in every}, 8)
        for kernel, pointers in every:
            with self.subTest(f"{kernel} {pointers}"):
                compiled = ptx.compiled(kernel, pointers, 80)
                self.assemble(compiled, "sm_80")
                self.assemble(compiled, "sm_90")
                parameters = re.search(rf"\.entry {compiled.name}\((.*?)\)", compiled.ptx, re.S)[1]
                self.assertEqual(parameters.count(".param .u64"), len(pointers))
                self.assertEqual(parameters.count(".param "), len(pointers))
                self.assertRegex(compiled.ptx, rf"\.reqntid {compiled.threads}\b")
                self.assertLessEqual(compiled.shared_bytes, 48 * 1024)
                self.assertNotIn(str(helpers.ROOT), compiled.ptx)

    @parameterized.parameters(70, 75)
    def test_each_kernel_compiles_for_older_gpus(self, architecture):
        last = {version[0].name: version for version in versions(problems.to_check())}
        self.assertLen(last, 8)
        for version in last.values():
            self.assemble(ptx.compiled(*version, architecture), f"sm_{architecture}")

    def test_streaming_kernels_move_vectors_and_keep_them_in_registers(self):
        for kernel, pointers in versions(problems.to_time(2**18)):
            if kernel.name == "snap" or kernel.name.startswith("gather"):
                compiled = ptx.compiled(kernel, pointers, 80)
                self.assertEqual(compiled.shared_bytes, 0, kernel)
                self.assertIn("st.global.v4", compiled.ptx, kernel)

    @helpers.quick
    def test_a_kernel_is_compiled_once(self):
        version = versions([next(problems.to_check())])[0]
        self.assertIs(ptx.compiled(*version, 80), ptx.compiled(*version, 80))


if __name__ == "__main__":
    absltest.main()
