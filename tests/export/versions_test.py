"""An older LiteRT gives the right values for a default file, or refuses it when it loads it."""

import json
import os
import pathlib
import sys
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import weightbook as wb
from tests import helpers
from tests.export import runtimes
from tests.helpers import normal
from weightbook import _codebooks
from weightbook._codebooks import Scheme

# `make install-old-litert` puts it there. This release gives zeros for blocks, and gets -8 wrong.
OLD_LITERT, OLD_VERSION = pathlib.Path(sys.prefix, "old-litert"), "1.2.0"
_RUN = """
import json, sys, numpy as np
if sys.argv[1] == "tensorflow":
    import tensorflow as tf
    Interpreter, OpResolverType = tf.lite.Interpreter, tf.lite.experimental.OpResolverType
else:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

def error(name, kernels):
    try:
        interpreter = Interpreter(f"{name}.tflite", experimental_op_resolver_type=kernels)
    except ValueError:
        return None
    data = np.load(f"{name}.npz")
    (y,) = interpreter.get_signature_runner()(x=data["x"]).values()
    return float(np.linalg.norm(y - data["y"]) / np.linalg.norm(data["y"]))

kinds = OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
print(json.dumps({name: [error(name, kind) for kind in kinds] for name in sys.argv[2:]}))
"""


def compressed(bits, granularity):
    x = keras.Input((3, 3, 32), name="x")
    y = layers.Flatten()(layers.Conv2D(16, 2, activation="relu")(x))
    model = keras.Model(x, layers.Concatenate()([layers.Dense(n)(y) for n in (40, 5)]))
    choice = {"bits": bits, "granularity": granularity}
    return wb.compress(model, bits=8, runtime="litert", overrides={"*": choice})


def with_minus_8():
    """Its 4-bit grids use all 16 integers, as those in the files of earlier releases do."""
    with mock.patch.object(_codebooks, "grid_scheme", lambda *_: Scheme(16, is_grid=True)):
        small = compressed(4, "channel")
    assert all(book.indices.min() == 0 for book in wb.clustering.codebooks(small).values())
    return small


def with_zeros(block):
    x = keras.Input((3, 3, 32), name="x")
    y = layers.Dense(256)(layers.Flatten()(layers.Conv2D(64, 2)(x)))
    schedule, overrides = (
        wb.pruning.ConstantSparsity(0.92, 0),
        {layers.Dense: {"block_size": block}},
    )
    model = wb.pruning.prune_low_magnitude(keras.Model(x, y), schedule, overrides=overrides)
    model(normal(1, 3, 3, 32), training=True)
    return model


class VersionsTest(helpers.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        keras.utils.set_random_seed(0)
        cls.folder = cls.enter_context(tempfile.TemporaryDirectory())
        models = {f"{bits}-bit": compressed(bits, "channel") for bits in (8, 4, 2)}
        models |= {"blocks": compressed(4, "block"), "minus-8": with_minus_8()}
        models["clusters"] = wb.cluster_weights(wb.strip_clustering(models["8-bit"]), 16)
        cls.keys = {name: list(wb.clustering.codebooks(model)) for name, model in models.items()}
        models["sparse"] = with_zeros((4, 1))
        models["sparse-integers"] = wb.compress(with_zeros((16, 1)), bits=8, runtime="litert")
        cls.reports, x = {}, normal(8, 3, 3, 32)
        for name, model in models.items():
            path = os.path.join(cls.folder, name)
            cls.reports[name] = wb.export.save_litert(model, f"{path}.tflite", check=False)
            np.savez(path, x=x, y=model(x))

    def errors(self, *arguments, **env):
        """For each file, with XNNPACK and without. It is None where the file is refused."""
        result = helpers.python("-c", _RUN, *arguments, *self.reports, cwd=self.folder, env=env)
        return json.loads(result.stdout)

    def test_the_reports_have_the_oldest_version_and_what_the_gpu_leaves(self):
        versions = {name: report.oldest_version for name, report in self.reports.items()}
        newer = {"blocks": "2.1.0", "2-bit": "2.1.2"}
        self.assertEqual(versions, dict.fromkeys(versions, "1.0.1") | newer)
        for name in "sparse", "sparse-integers":
            self.assertIn("sparse FULLY_CONNECTED", self.reports[name].not_on_gpu)
        self.assertRegex(str(self.reports["minus-8"]), "at 8 bits .*it holds -8")
        self.assertRegex(str(self.reports["4-bit"]), "GPU delegate .*FULLY_CONNECTED version 12")

    def test_the_files_are_compressed(self):
        for name, (convolution, wide, _) in self.keys.items():
            path = os.path.join(self.folder, f"{name}.tflite")
            integer = [] if name == "clusters" else [wide]
            runtimes.assert_compressed(self, path, [convolution, wide], integer)

    def test_an_old_litert(self):
        if not OLD_LITERT.is_dir():
            self.skipTest("It needs `make install-old-litert`.")
        for name, errors in self.errors("litert", PYTHONPATH=str(OLD_LITERT)).items():
            if self.reports[name].oldest_version > OLD_VERSION:
                self.assertEqual(errors, [None, None], name)
            else:
                self.assertLess(np.max(errors), 0.03, name)

    @helpers.quick
    def test_the_interpreter_of_tensorflow(self):
        for name, errors in self.errors("tensorflow").items():
            if self.reports[name].oldest_version == "1.0.1" or errors != [None, None]:
                self.assertAllLess(errors, 0.03)


if __name__ == "__main__":
    tf.test.main()
