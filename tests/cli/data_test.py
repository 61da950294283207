"""The files that the commands take as inputs, as users save them."""

import csv
import io
import pathlib
import random

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from tests.cli.support import CommandTestCase
from tests.model import frames_test
from weightbook.cli import _inputs

CSV = "age,city,id,member\n1.5,Zürich,7,true\n-2,NA,1099511627777,false\n0,007,0,true\n"
COLUMNS = {
    "age": [1.5, -2, 0],
    "city": ["Zürich", "NA", "007"],
    "id": [7, 2**40 + 1, 0],
    "member": [True, False, True],
}


def text_model():
    words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")
    return keras.Sequential([keras.Input((1,), dtype="string", name="text"), words])


def read(name, content, model, *others):
    pathlib.Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return _inputs.read(name, model, *others)[0]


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

    def test_a_table_from_a_spreadsheet_gives_the_same_inputs(self):
        model, german = frames_test.by_column(), CSV.replace(",", ";").replace("1.5", "1,5")
        for content in [
            german.encode("cp1252"),
            german.replace(";", "\t").encode("utf-16"),
            "sep=;\n" + german,
            "Members,,,\nExported,2024,by,Ann\n,,,\n" + CSV,
            CSV.replace("1099511627777", '"1,099,511,627,777"'),
            german.replace("1099511627777", "1.099.511.627.777,00"),
        ]:
            found = read("x.csv", content, model)
            self.assertEqual(
                {name: x[:, 0].tolist() for name, x in found.items()}, COLUMNS, content
            )

    def test_numbers_in_any_dialect_come_back(self):
        rng, model = random.Random(0), helpers.sequential((3,), layers.Dense(1))
        for _ in range(60):
            x = [[round(rng.uniform(-3e4, 3e4), 2) for _ in range(3)] for _ in range(4)]
            marks = rng.choice([".", ".,", ".'", ",", ",.", ",\N{NO-BREAK SPACE}"])
            local = str.maketrans({".": marks[0], ",": marks[1:]})
            rows = [
                ["Größe, mm", "Länge; m", "c"],
                *([f"{v:,}".translate(local) for v in r] for r in x),
            ]
            if index := rng.choice([None, [""], ["id"], ["Unnamed: 0"]]):
                rows = [([i] if i else index) + row for i, row in enumerate(rows)]
            titles = rng.choice([[], [["Report"], []], [["Report", "", ""]]])
            text = io.StringIO()
            csv.writer(text, delimiter=rng.choice(",;\t|")).writerows(titles + rows)
            content = text.getvalue().encode(rng.choice(["utf-8-sig", "cp1252", "utf-16"]))
            self.assertAllEqual(read("x.csv", content, model), np.float32(x), text.getvalue())

    def test_ids_keep_every_digit(self):
        ids, rows = [2**53 + 1, 7, 2**63 - 1], "user\n9007199254740993.0\n7e0\n9223372036854775807"
        model = helpers.sequential((1,), layers.Hashing(9), dtype="int64")
        self.assertEqual(read("x.csv", rows, model)[:, 0].tolist(), ids)
        for cell, why in ("9.0072E+15", "lost its last digits"), (2**63, "takes int64"):
            with self.assertRaisesRegex(ValueError, f"line 3 of the column 'user'.*{why}"):
                read("x.csv", f"user\n1\n{cell}\n", model)

    def test_one_column_is_not_split(self):
        self.assertAllEqual(
            read("x.csv", "price\n1,5\n2,25\n3\n", helpers.sequential((1,), layers.Dense(1))),
            [[1.5], [2.25], [3]],
        )
        texts = ["one; two", "three", "a|b", "four"]
        self.assertEqual(
            read("x.csv", "\n".join(["review", *texts]), text_model())[:, 0].tolist(), texts
        )

    def test_quotes_never_merge_rows(self):
        texts = ['"good', "fair", 'a 12" disc', "bad"]
        rows = [f"{i}\t{text}" for i, text in enumerate(texts)]
        for lines in ["text", *texts], ["id\ttext", *rows]:
            self.assertEqual(read("x.tsv", "\n".join(lines), text_model())[:, 0].tolist(), texts)
        for content in 'id,text\n1,"good\n2,fair\n', 'id,text\n1,"good\n2,fair\n3,12"\n':
            with self.assertRaisesRegex(ValueError, "Line 2 .* has a quote.*good"):
                read("x.csv", content, text_model())
        found = read("x.csv", 'id,text\n1,"two\nlines"\n2,"a ""b"", c"\n', text_model())
        self.assertEqual(found[:, 0].tolist(), ["two\nlines", 'a "b", c'])

    def test_an_ambiguous_table_gets_a_message(self):
        model, german = frames_test.by_column(), CSV.replace(",", ";")
        for content, message in [
            (CSV.encode("utf-16-le"), "Save it as UTF-8"),
            (german.replace("1.5", "1,500"), "line 2 .* 'age' is '1,500', .* 1.500 or 1500"),
            (german.replace("1.5", "1.500"), "line 2 .* 'age' is '1.500', .* 1.500 or 1500"),
            (german.replace("-2", "2,5"), "line 3 .* is '2,5', and an earlier one is '1.5'"),
            (CSV.replace("-2", ""), "line 3 of the column 'age' is ''"),
            (CSV + "1,a,2,true,9\n", "Line 5 .* has 5 cells"),
            (CSV + "1,2,true\n", "Line 5 .* has 3 cells"),
            (CSV.replace("age", "years"), "no column for the input age"),
            ("1,2\n3,4\n", "Add a header"),
            ("age,city\n", "needs a header, and rows"),
            ("\n", "is empty"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                read("x.csv", content, model)

    def test_a_text_file_has_an_input_on_each_line(self):
        model = text_model()
        for text in (
            "a b\nü\n",
            "a b\nü".encode("utf-16"),
            "\N{ZERO WIDTH NO-BREAK SPACE}a b\r\n\r\nü",
        ):
            self.assertEqual(read("x.txt", text, model).tolist(), [["a b"], ["ü"]])
        with self.assertRaisesRegex(ValueError, "is text, and .* takes numbers"):
            read("x.txt", "a", self.model)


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
