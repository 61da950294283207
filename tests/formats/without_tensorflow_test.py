"""Stored packed files can be read and inspected without TensorFlow or Keras."""

import json
import pathlib
import pickle

import numpy as np
from absl.testing import absltest

from tests import helpers
from tests.codebooks import examples, packed_file_test
from weightbook import _packed_file

HERE = pathlib.Path(__file__).parent

_READ = """
import pickle, sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import weightbook as wb

def error_of(function):
    try:
        function()
    except (ImportError, ValueError) as error:
        return str(error)

errors = [error_of(lambda: wb.read_packed("notes.txt")), error_of(lambda: wb.compress)]
with open("result.pickle", "wb") as file:
    pickle.dump(([wb.read_packed(path) for path in sys.argv[1:]], errors), file)
"""

_INSPECT = """
import importlib.util, sys, _weightbook_main
assert _weightbook_main.main(sys.argv[1:]) == 0
assert importlib.util.find_spec("tensorflow") and not {"tensorflow", "keras"} & set(sys.modules)
"""

_LOAD = """
import sys, weightbook, keras
print(*(keras.saving.load_model(path).name for path in sys.argv[1:]))
"""


def bits_of(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


class WithoutTensorFlowTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = helpers.temp_dir(self)

    @helpers.quick
    def test_read_packed_gives_the_stored_weights(self):
        stored = sorted(HERE.glob("*_v1/*.safetensors"))
        self.assertLen(stored, 9)
        book, writer = (
            examples.random_codebook("channel", 0, ["bfloat16"]),
            _packed_file.PackedWriter(),
        )
        writer.add_weight(*packed_file_test.encoded(book))
        writer.write(str(self.directory / "bfloat16"))
        (self.directory / "notes.txt").write_text("This is some other file.")

        helpers.python("-c", _READ, "bfloat16", *stored, cwd=self.directory)
        (bfloat16, *read), errors = pickle.loads((self.directory / "result.pickle").read_bytes())
        self.assertEqual(bits_of(bfloat16.values()), bits_of([examples.reference_values(book)]))
        by_name = {path.stem: [*w.values()] for path, w in zip(stored, read, strict=True)}
        for name in "float32", "float16", "int8", "text":
            expected = np.load(HERE / "exported_v1" / f"{name}.npz").values()
            self.assertEqual(bits_of(by_name[name]), bits_of(expected))
        grouped = np.load(HERE / "compressed_v1" / "deflated.npy")
        self.assertEqual(bits_of(by_name["deflated"][:1]), bits_of([grouped]))
        self.assertIn("not a packed file", errors[0])
        self.assertIn("weightbook.compress needs TensorFlow", errors[1])

    @helpers.quick
    def test_inspect_does_not_load_tensorflow_where_it_is_installed(self):
        path = HERE / "compressed_v1" / "model.safetensors"
        arguments = "inspect", path, "--json", "--html", "page.html"
        summary = json.loads(helpers.python("-c", _INSPECT, *arguments, cwd=self.directory).stdout)
        self.assertEqual(summary["file_bytes"], path.stat().st_size)
        self.assertIn("embed/embeddings", (self.directory / "page.html").read_text())

    def test_the_kernels_need_no_library_for_packed_files(self):
        missing = "import sys; sys.modules.update(tensorflow=None, safetensors=None, jinja2=None)"
        result = helpers.python("-c", f"{missing}; import weightbook; print(weightbook.kernels)")
        self.assertIn("weightbook.kernels", result.stdout)

    def test_a_plain_import_still_registers_the_layers_with_keras(self):
        paths = HERE / "clustered_v1" / "model.keras", HERE / "tables_v1" / "model.keras"
        self.assertEqual(helpers.python("-c", _LOAD, *paths).stdout, "stored stored\n")


if __name__ == "__main__":
    absltest.main()
