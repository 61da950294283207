"""Tables in Keras's files, in `get_weights`, and under Keras's callbacks."""

import keras
import numpy as np
from absl.testing import absltest, parameterized

from tests import helpers
from tests.embeddings import support


class KerasFilesTest(support.TestCase):
    @parameterized.parameters("m.keras", "m.weights.h5", "m.weights.json")
    def test_files_carry_rows_slots_and_counters(self, name):
        source, path = support.trained(**support.LIMITS), helpers.temp_dir(self) / name
        if name == "m.keras":
            source.save(path)
            target = keras.saving.load_model(path)
        else:
            source.save_weights(path, **({"max_shard_size": 1e-6} if "json" in name else {}))
            target = support.train(support.recommender(shards=5, **support.LIMITS), [9])
            target.load_weights(path)
        self.assertSameModel(support.train(source, [3, 4]), support.train(target, [3, 4]))

    @helpers.quick
    def test_get_weights_is_a_snapshot_that_set_weights_restores(self):
        model, twin = support.trained(), support.Recommender()
        twin(support.batch()[0])
        with support.small_chunks():
            np.savez(path := helpers.temp_dir(self) / "w.npz", *model.get_weights())
        slots = model.tables["user"].items("velocity")[1]
        model.set_weights(model.get_weights())
        self.assertAllEqual(model.tables["user"].items("velocity")[1], slots)
        twin.set_weights(weights := list(np.load(path).values()))
        support.train(model, range(3, 9)).set_weights(weights)
        self.assertSameModel(model, twin, slots=())
        for spoil, message in (lambda w: w / 2, "Arithmetic"), (lambda w: w[:-1], "cut short"):
            with self.assertRaisesRegex(ValueError, message):
                model.tables["user"].set_weights(
                    list(map(spoil, twin.tables["user"].get_weights()))
                )
        self.assertSameModel(model, twin, slots=())

    def test_backup_checkpoint_and_early_stopping_callbacks_keep_the_tables(self):
        folder, (x, y) = helpers.temp_dir(self), support.batch()

        def fit(model, *callbacks):
            model.fit(x, y, batch_size=24, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
            return model

        def built():
            keras.utils.set_random_seed(0)
            model = support.recommender()
            model(x)
            return model

        crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
        with self.assertRaises(ZeroDivisionError):
            fit(built(), keras.callbacks.BackupAndRestore(folder / "backup"), crash)
        resumed = fit(built(), keras.callbacks.BackupAndRestore(folder / "backup"))
        self.assertEqual(resumed.history.epoch, [2, 3])
        self.assertSameModel(resumed, fit(built()))

        worst = {"monitor": "loss", "mode": "max"}  # So that the first epoch is kept.
        stopped = fit(
            built(),
            keras.callbacks.ModelCheckpoint(folder / "best.keras", save_best_only=True, **worst),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True, **worst),
        )
        self.assertSameModel(stopped, keras.saving.load_model(folder / "best.keras"), slots=())
        self.assertSameModel(stopped, support.train(built(), [0]), slots=())


if __name__ == "__main__":
    absltest.main()
