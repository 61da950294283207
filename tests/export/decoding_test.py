"""The operators that decode a weight in each runtime, against the reference decoder."""

import numpy as np
from absl.testing import absltest, parameterized
from ai_edge_litert.interpreter import Interpreter

from tests import helpers
from tests.codebooks.examples import KINDS, random_codebook, reference_values
from weightbook.export import _saved_model
from weightbook.export._litert import decoding, flatbuffer, graph
from weightbook.export._runtime.matrices import Matrix


def examples(kind, dtype):
    books = [random_codebook(kind, seed, [dtype]) for seed in range(12)]
    # With many channels, LiteRT stores its positions in narrower integers.
    return books + [random_codebook(kind, seed, [dtype], (40, 50)) for seed in range(4)]


@helpers.quick
@parameterized.parameters(*KINDS)
class DecodingTest(parameterized.TestCase):
    def test_saved_model(self, kind):
        for dtype in ["float32"] if "groups" in kind else ["float32", "bfloat16"]:
            books = examples(kind, dtype)
            weights = _saved_model._DecodedWeights(books)
            weights.initialize()
            for i, book in enumerate(books):
                values, expected = weights.read(i).numpy(), reference_values(book)
                self.assertEqual(values.shape, expected.shape)
                self.assertEqual(values.tobytes(), expected.tobytes())

    def test_litert(self, kind):
        path, main = str(helpers.temp_dir(self) / "model.tflite"), graph.Graph("main")
        books, ops = examples(kind, "float32"), decoding.LiteRTOps(main)
        main.outputs = [ops.decode(Matrix(None, book)) for book in books]
        flatbuffer.write([main], path)
        interpreter = Interpreter(path)
        interpreter.allocate_tensors()
        interpreter.invoke()
        for output, book in zip(interpreter.get_output_details(), books, strict=True):
            values = interpreter.get_tensor(output["index"])
            np.testing.assert_array_equal(values, reference_values(book), strict=True)


if __name__ == "__main__":
    absltest.main()
