"""The files that the commands take as inputs, as users save them."""

import pathlib
import sys
import types
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers
from PIL import Image

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.model import frames_test
from weightbook.cli import _data, _models

CSV = "age,city,id,member\n1.5,Zürich,7,true\n-2,NA,1099511627777,false\n0,007,0,true\n"
COLUMNS = {
    "age": [1.5, -2, 0],
    "city": ["Zürich", "NA", "007"],
    "id": [7, 2**40 + 1, 0],
    "member": [True, False, True],
}


def read(name, content, model, *others):
    pathlib.Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _data.Source(name, *others).inputs_for(model)


@helpers.quick
class TextFilesTest(CommandTestCase):
    def test_a_table_saved_in_any_way_gives_the_same_inputs(self):
        model, lines = frames_test.by_column(), CSV.splitlines()
        for text in [
            *(CSV.replace(",", separator) for separator in (",", ";", "\t", ", ")),
            *(ending.join(lines) for ending in ("\r\n", "\r", "\n\n", ",\n")),
            "\N{ZERO WIDTH NO-BREAK SPACE}" + CSV,
            "\n" + CSV + ",,,\n",
            "\n".join([lines[0].upper(), *lines[1:]]).replace("true", "TRUE"),
            "\n".join('"' + line.replace(",", '","') + '"' for line in lines),
            "\n".join(f"{i or ''},{line}" for i, line in enumerate(lines)),
        ]:
            found = read("x.csv", text, model)
            self.assertEqual({name: x[:, 0].tolist() for name, x in found.items()}, COLUMNS, text)

    def test_an_ambiguous_table_gets_a_message(self):
        model = frames_test.by_column()
        for content, message in [
            (CSV.encode("utf-16"), "Save it as UTF-8"),
            (CSV.encode("utf-16-le"), "Save it as UTF-8"),
            (CSV.encode("cp1252"), "Save it as UTF-8"),
            (CSV.replace(",", ";").replace("1.5", "1,5"), "row 1 of the column 'age' is '1,5'"),
            (CSV.replace("-2", ""), "row 2 of the column 'age' is ''"),
            (CSV + "1,a,2,true,9\n", "not a table.*line 5"),
            (CSV.replace("age", "years"), "no column for the input age"),
            ("1,2\n3,4\n", "Add a header"),
            ("age,city\n", "needs a header, and rows"),
            ("\n", "is empty"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                read("x.csv", content, model)

    def test_a_text_file_has_an_input_on_each_line(self):
        words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
        model = helpers.sequential((1,), words, dtype="string")
        for text in "a b\nü\n", "\N{ZERO WIDTH NO-BREAK SPACE}a b\r\n\r\nü":
            self.assertEqual(read("x.txt", text, model).tolist(), [["a b"], ["ü"]])
        with self.assertRaisesRegex(ValueError, "is text, and .* takes numbers"):
            read("x.txt", "a", self.model)


class ImagesTest(CommandTestCase):
    def setUp(self):
        super().setUp()
        self.pixels = np.random.default_rng(0).integers(256, size=(8, 6, 3), dtype="uint8")
        self.model = helpers.sequential((8, 6, 3), layers.Rescaling(1 / 255), layers.Conv2D(40, 3))
        pathlib.Path("images/cats").mkdir(parents=True)

    def read(self, *others):
        return _data.Source("images", *others).inputs_for(self.model)[0]

    @helpers.quick
    def test_an_image_saved_in_any_way_gives_the_same_pixels(self):
        image, exif = Image.fromarray(self.pixels), Image.Exif()
        exif[0x0112] = 6  # The camera was held on its side.
        image.save("images/a.png")
        image.save("images/cats/B.BMP")
        image.convert("RGBA").save("images/c.png")
        image.transpose(Image.Transpose.ROTATE_90).save("images/d.png", exif=exif)
        for name in "notes.txt", "._a.png":
            pathlib.Path("images", name).write_text("Not an image.")
        self.assertAllEqual(self.read(), [self.pixels] * 4)
        self.assertAllClose(self.read([-1, 1])[0], self.pixels / 127.5 - 1)

    @helpers.quick
    def test_what_could_go_wrong_is_named(self):
        with self.assertRaisesRegex(ValueError, "has no image"):
            self.read()
        Image.fromarray(self.pixels[..., 0]).resize((50, 20)).save("images/grey.jpg")
        self.model = helpers.sequential((8, 6, 3), layers.Conv2D(4, 3))
        with self.assertWarnsRegex(UserWarning, "--pixel-range 0 1"):
            self.assertEqual(self.read().shape, (1, 8, 6, 3))
        pathlib.Path("images/cut.jpg").write_bytes(
            pathlib.Path("images/grey.jpg").read_bytes()[:99]
        )
        with self.assertRaisesRegex(ValueError, "Cannot read images/cut.jpg"):
            self.read([0, 1])

    def test_compress_takes_a_folder(self):
        self.model.save("model.keras")
        for i in range(3):
            Image.fromarray(np.roll(self.pixels, i)).save(f"images/{i}.png")
        printed = self.run_command("compress model.keras --bits 4 --calibration images -o m.tflite")
        self.assertIn("m.tflite beside model.keras, on images", printed)


class CommandsTest(CommandTestCase):
    def test_a_table_gives_the_file_that_its_numbers_give(self):
        header = ",".join(f"x{i}" for i in range(40))
        np.savetxt("x.csv", self.x, delimiter=",", header=header, comments="")
        np.save("x.npy", self.x)
        for name in "x.csv", "x.npy":
            self.run_command(
                f"compress model.keras --target-size 5kB --calibration {name} -o {name}.safetensors"
            )
        self.assertSameBits(*(wb.export.load_packed(f"x.{s}.safetensors") for s in ("csv", "npy")))
        labels = np.argmax(self.model(self.x), 1)
        np.savetxt("y.csv", labels, "%d", header="class", comments="")
        printed = self.run_command(
            "compare model.keras x.csv.safetensors --data x.csv --labels y.csv --outputs logits"
        )
        self.assertRegex(printed, r"accuracy +1\b")

    @helpers.quick
    def test_a_preset_opens_as_the_first_task_that_it_has_weights_for(self):
        def task(result):
            return types.SimpleNamespace(from_preset=mock.Mock(side_effect=[result]))

        hub = types.ModuleType("keras_hub")
        hub.__spec__ = mock.Mock()
        hub.models = types.SimpleNamespace(
            CausalLM=task(ValueError()),
            ImageClassifier=task(self.model),
            MaskedLM=task(RuntimeError("No such\nmodel.")),
        )
        with mock.patch.dict(sys.modules, keras_hub=hub):
            self.assertIs(_models.load("hf://owner/name", []), self.model)
            for task, message in (
                ("MaskedLM", "cannot open hf://a/b: No such model"),
                ("X", "--task"),
            ):
                with self.assertRaisesRegex(ValueError, message):
                    _models.load("hf://a/b", [], task)


class DamageTest(CommandTestCase):
    @helpers.quick
    def test_a_damaged_array_gets_one_line(self):
        np.save("x.npy", self.x)
        whole = pathlib.Path("x.npy").read_bytes()
        huge = whole.replace(b"(20, 40), }          ", b"(200000000000, 40), }")
        self.assertNotEqual(huge, whole)
        for content in b"", whole[:30], whole[:-9], huge, whole.replace(b"<f4", b"|O "):
            pathlib.Path("x.npy").write_bytes(content)
            line = "compress model.keras --bits 4 --calibration x.npy -o m.safetensors"
            self.assertRegex(self.run_command(line, 1), r"\A.*x.npy .*damaged.*\n\Z")

    @parameterized.parameters("cut", "huge")
    def test_a_damaged_h5_file_gets_one_line(self, damage):
        keras.saving.save_model(self.model, "model.h5")
        whole = pathlib.Path("model.h5").read_bytes()
        shape, huge = np.array([[40, 50], [2**28, 50]], "<u8")
        content = whole[:5000] if damage == "cut" else whole.replace(shape.data, huge.data)
        self.assertNotEqual(content, whole)
        pathlib.Path("model.h5").write_bytes(content)
        self.assertRegex(
            self.run_command("inspect model.h5", 1), r"\A.*model.h5: it is damaged.*\n\Z"
        )


if __name__ == "__main__":
    tf.test.main()
