"""No output takes the place of an input, under any name and even with --force."""

import os
import pathlib

import tensorflow as tf
from absl.testing import parameterized

from tests import helpers
from tests.cli.support import CommandTestCase


def contents():
    return {path: path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()}


@helpers.quick
class PathsTest(CommandTestCase):
    def test_inputs_stay_as_they_are(self):
        os.symlink("model.keras", "link.keras")
        os.link("model.keras", "hard.keras")
        os.symlink(".", "here")
        for name in "x.npy", "plan.json", "mine.py", "images/a.png", "old/assets/m.index":
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text(name)
        before, same = contents(), "would replace the model"
        for line, message in [
            ("compress model.keras -o model.keras", same),
            ("compress link.keras -o here/model.keras", same),
            ("compress model.keras -o link.keras", same),
            ("export model.keras -o hard.keras", same),
            (f"export model.keras -o file://{self.directory}/model.keras", same),
            ("export model.keras -o a.tflite --c-array link.keras", same),
            ("compress model.keras -o a.keras --save-plan hard.keras", same),
            ("inspect model.keras --html hard.keras", same),
            ("export old -o old/ --format saved-model", same),
            ("export old -o old/assets/new.keras", same),
            ("export old/assets/m.index -o old --format saved-model", same),
            ("export old/assets/m.index -o old/assets/m --format checkpoint", same),
            ("compress model.keras --calibration x.npy -o x.npy --format packed", "two things"),
            ("compress model.keras --calibration images -o a.keras --html images/a.png", "two th"),
            ("compress model.keras --plan plan.json -o a.keras --html plan.json", "two things"),
            ("compress model.keras --import mine.py -o a.keras --save-plan mine.py", "two things"),
            ("compress model.keras -o a.keras --html here/a.keras", "two things"),
        ]:
            self.assertIn(message, self.run_command(f"{line} --force", 1), line)
        self.assertEqual(contents(), before)

    @parameterized.parameters(os.symlink, os.link)
    def test_a_file_is_not_compared_with_itself(self, link):
        link("model.keras", "other.keras")
        self.assertIn("are one file", self.run_command("compare model.keras other.keras", 1))


if __name__ == "__main__":
    tf.test.main()
