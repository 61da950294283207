"""pandas DataFrames as a model's inputs."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from weightbook import _data

AGE, CITY = helpers.normal(64), np.array(["Oslo", "Zürich", "NA", "007"] * 16)
MEMBER, ID = AGE > 0, np.arange(64) + 2**40
FRAME = pd.DataFrame({"id": ID, "city": CITY, "member": MEMBER, "age": AGE})
ARRAYS = {"age": AGE, "city": CITY.astype(object), "id": ID, "member": MEMBER}


def by_column():
    """A model with a named input for each column of `FRAME`."""
    types = {"age": "float32", "city": "string", "id": "int64", "member": "bool"}
    x = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in types.items()}
    features = [
        x["age"],
        layers.StringLookup(vocabulary=list(CITY[:4]), output_mode="one_hot")(x["city"]),
        keras.ops.cast(x["id"] % 4, "float32"),
        keras.ops.cast(x["member"], "float32"),
    ]
    features = [keras.ops.cast(each, "float32") for each in features]
    hidden = layers.Dense(64, "relu", name="hidden")(layers.Concatenate()(features))
    return keras.Model(x, layers.Dense(8, name="out")(hidden))


def whole(model, data):
    batches = _data.calibration_batches(model, data, None)
    return keras.tree.map_structure(lambda *parts: tf.concat(parts, 0), *batches)


@helpers.quick
class FramesTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("plain", FRAME),
        ("categorical", FRAME.astype({"city": "category", "id": "category"})),
        ("nullable", FRAME.convert_dtypes()),
        ("objects", FRAME.astype(object)),
        ("other_case", FRAME.rename(columns=str.upper)),
        ("more_columns", FRAME.assign(label=1)),
        ("with_labels", (FRAME, pd.Series(AGE))),
    )
    def test_each_input_takes_its_column(self, data):
        found = whole(by_column(), data)
        for name, expected in ARRAYS.items():
            self.assertAllEqual(found[name], tf.constant(expected[:, None]), name)

    def test_one_input_takes_all_the_columns(self):
        frame = FRAME[["age", "member"]].assign(size=pd.Categorical([1, 2] * 32))
        found = whole(helpers.sequential((3,), layers.Dense(2)), frame)
        self.assertAllEqual(found, np.stack([AGE, MEMBER, [1, 2] * 32], 1))

    @parameterized.parameters(
        (FRAME.drop(columns="age"), "no column for the input age.*id, city, member"),
        (FRAME.assign(age="old"), "row 0 of the column 'age' is 'old'"),
        (FRAME.assign(age=np.nan), "holds NaN"),
        (FRAME.assign(id=1.5), "'id' is '1.5', where the model takes int64"),
        (FRAME.assign(id=float(2**53 + 1)), "keep large ones out of floats"),
        (FRAME.assign(Age=0).rename(columns={"age": "AGE"}), "2 columns named age"),
        (FRAME[:0], "is empty"),
    )
    def test_a_frame_that_does_not_fit_is_refused(self, frame, message):
        with self.assertRaisesRegex(ValueError, message):
            whole(by_column(), frame)


class FunctionsTest(helpers.TestCase):
    def test_they_give_for_a_frame_what_they_give_for_arrays(self):
        model, results = by_column(), []
        for data in FRAME, {name: array[:, None] for name, array in ARRAYS.items()}:
            clustered = wb.compress(model, bits=3, calibration_data=data, tuning_steps=0)
            keras.utils.set_random_seed(0)
            history = wb.distill(model, clustered, data, batch_size=64, verbose=0)
            comparison = wb.compare(model, clustered, data, pd.DataFrame(np.ones((64, 8))))
            results.append((history.history, comparison.error, comparison.metrics))
        self.assertAllClose(*results)


if __name__ == "__main__":
    tf.test.main()
