"""Keras's callbacks, as one of several workers runs them."""

import os
from unittest import mock

import keras
import numpy as np
from absl.testing import absltest

from tests import helpers
from weightbook.distribute._cluster.world import World
from weightbook.distribute._training import callbacks


@helpers.quick
class CallbacksTest(helpers.TestCase):
    def test_another_worker_may_create_a_checkpoints_folder_at_the_same_moment(self):
        folder, makedirs = helpers.temp_dir(self), os.makedirs

        def just_too_late(path, *args, **kwargs):
            if os.path.dirname(path) == str(folder):
                makedirs(path, exist_ok=True)
            makedirs(path, *args, **kwargs)

        model = helpers.sequential((1,), keras.layers.Dense(1))
        model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        checkpoint = keras.callbacks.ModelCheckpoint(
            folder / "{epoch}/m.keras", monitor="loss", save_best_only=True
        )
        adapted = callbacks.for_worker(World(workers=2, worker=1), [checkpoint])
        with mock.patch.object(os, "makedirs", just_too_late):
            model.fit(np.ones((1, 1)), np.ones(1), epochs=2, verbose=0, callbacks=adapted)
        # The second epoch is no better, and gets no folder.
        self.assertCountEqual(folder.rglob("*"), [folder / "1", folder / "1/m.keras"])


if __name__ == "__main__":
    absltest.main()
