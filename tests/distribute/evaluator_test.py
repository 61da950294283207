"""`CheckpointedEvaluator` in one process. Two of the `programs` run it on clusters."""

import collections
import json
import os
import shutil
import threading
import time
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import weightbook as wb
from tests import helpers
from tests.distribute.programs import killed
from weightbook import _assets
from weightbook.distribute import CheckpointedEvaluator
from weightbook.distribute._evaluation import records
from weightbook.distribute._evaluation.metric_runner import MetricRunner

X = helpers.normal(23, 4)
Y = (X[:, :3] > 0).astype("float32")
FORMATS = helpers.ROOT / "tests" / "formats"


def rows(*arrays, batch=3):
    return tf.data.Dataset.from_tensor_slices(arrays or (X, Y)).batch(batch)


def classifier():
    model = helpers.sequential((4,), keras.layers.Dense(3, "sigmoid"))
    model.set_weights([np.eye(4, 3) + 0.25, np.zeros(3)])
    return model


def mae(model):
    return {"mae": np.abs(model(X) - Y).mean()}


class Largest(keras.Metric):
    """Its state is no sum, and does not start at zero."""

    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def reset_state(self):
        self.value.assign(-np.inf)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(tf.maximum(self.value, tf.reduce_max(-y_pred)))

    def result(self):
        return self.value


class EvaluatorTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.folder, self.model = helpers.temp_dir(self), classifier()
        self.batches, self.fatal = 0, None
        advance = MetricRunner.advance

        def counted(*arguments):
            if self.batches == self.fatal:
                raise KeyboardInterrupt
            self.batches += 1
            advance(*arguments)

        self.enter_context(mock.patch.object(MetricRunner, "advance", counted))
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", ".*afresh")

    def evaluator(self, dataset=None, metrics=("mae",), **options):
        dataset = rows() if dataset is None else dataset
        return CheckpointedEvaluator(dataset, metrics, self.folder, 2, **options)

    def interrupt(self, call, after=5):
        self.batches, self.fatal = 0, after
        self.assertRaises(KeyboardInterrupt, call)
        self.batches, self.fatal = 0, None

    @helpers.quick
    def test_resumes_to_the_results_of_keras(self):
        def metrics():
            return ["accuracy", keras.metrics.AUC(name="auc"), keras.metrics.F1Score(), Largest()]

        weights = np.linspace(0, 1, 23, dtype="float32")
        self.model.compile(loss="mse", weighted_metrics=metrics())
        self.model.reset_metrics()
        expected = self.model.evaluate(rows(X, Y, weights), return_dict=True, verbose=0)
        del expected["loss"]
        expected["largest"] = -np.min(self.model(X))
        self.interrupt(
            lambda: self.evaluator(rows(X, Y, weights), metrics()).evaluate(self.model, 1)
        )
        given = metrics()
        results = self.evaluator(rows(X, Y, weights), given).evaluate(self.model, tf.Variable(1))
        self.assertAllClose(results, expected)
        self.assertEqual(self.batches, 4)
        self.assertEqual(given[1].true_positives.numpy().sum(), 0)

        self.assertEqual(
            self.evaluator(rows(X, Y, weights), metrics()).evaluate(self.model, 1), results
        )
        self.assertEqual(self.batches, 4)
        (events,) = (self.folder / "eval").glob("events.*")
        event = list(tf.compat.v1.train.summary_iterator(str(events)))[-1]
        summaries = {value.tag: value.simple_value for value in event.summary.value}
        self.assertEqual((event.step, summaries["auc"]), (1, results["auc"]))
        self.assertEqual(summaries["f1_score/2"], results["f1_score"][2])

    @parameterized.parameters(False, True)
    def test_masks_and_named_outputs(self, run_eagerly):
        ids = keras.Input((4,), dtype="int64")
        embedded = keras.layers.Embedding(5, 3, mask_zero=True)(ids)
        heads = [keras.layers.Dense(1, name=name)(embedded) for name in "ab"]
        model, metrics = wb.cluster_weights(keras.Model(ids, heads), 4), {"a": "mae", "b": "mse"}
        model.compile(loss="mse", metrics=metrics, run_eagerly=run_eagerly)
        data = rows(np.tri(23, 4, dtype=int), (X[..., None], X[..., None]))
        expected = model.evaluate(data, return_dict=True, verbose=0)
        results = self.evaluator(data, metrics).evaluate(model, 0)
        self.assertAllClose(results, {name: expected[name] for name in ("a_mae", "b_mse")})

    def test_steps_and_names_are_kept_apart_and_can_be_pruned(self):
        first, second = self.evaluator(), self.evaluator(name="other")
        for evaluator, step in (first, 1), (first, 10), (second, 1):
            self.interrupt(lambda e=evaluator, step=step: e.evaluate(self.model, step))
        first.evaluate(self.model, 1)
        self.assertEqual(self.batches, 4)
        self.assertEqual(first.prune(), [])
        self.assertEqual(first.prune(older_than=0), [10])
        files = {str(path.relative_to(self.folder)) for path in self.folder.rglob("*.json")}
        self.assertEqual(files, {"eval/step_1/results.json", "other/step_1/state.json"})

    @parameterized.product(change=["weights", "metrics", "data set"], finished=[False, True])
    def test_state_from_other_weights_metrics_or_data_is_dropped(self, change, finished):
        def run(threshold=0.5, batch=3):
            metrics = ["mae", keras.metrics.Precision(threshold, name="p")]
            return self.evaluator(rows(batch=batch), metrics).evaluate(self.model, 1)

        run() if finished else self.interrupt(run)
        if change == "weights":
            self.model.weights[1].assign([0, 0, 1])
        options = {"metrics": {"threshold": 0.6}, "data set": {"batch": 4}}.get(change, {})
        with self.assertWarnsRegex(UserWarning, f"other {change}, so the evaluation starts afresh"):
            self.assertAllClose(run(**options)["mae"], mae(self.model)["mae"])

    @parameterized.parameters(False, True)
    def test_one_corrected_label_is_another_data_set(self, finished):
        def run(labels):
            return self.evaluator(rows(X, labels)).evaluate(self.model, 1)["mae"]

        run(Y) if finished else self.interrupt(lambda: run(Y))
        (labels := Y.copy())[1, 0] = 9  # In the middle of a batch.
        with self.assertWarnsRegex(UserWarning, "other batches"):
            self.assertAllClose(run(labels), np.abs(self.model(X) - labels).mean())

    def test_follow_takes_what_adapt_found_from_each_checkpoint(self):
        def adapt(model, ids):
            model.layers[0].adapt(ids)
            model.layers[1].adapt(np.float32(model.layers[0](ids)) * ids)
            return model

        def make():
            lookup = keras.layers.IntegerLookup(max_tokens=9)
            stack = lookup, keras.layers.Normalization(), keras.layers.Dense(1)
            return adapt(helpers.sequential((1,), *stack, dtype="int64"), ids[:2])

        ids, zeros, expected = np.c_[[3, 5, 5, 8, 8, 8]], np.zeros((6, 1), "float32"), {}
        trained, evaluator = make(), self.evaluator(rows(ids, zeros))
        bare = tf.train.Checkpoint(model=trained)
        tf.train.CheckpointManager(bare, self.folder / "bare", 1).save(1)
        with self.assertRaisesRegex(ValueError, "does not hold the vocabulary .*Vocabularies"):
            evaluator.follow(make(), self.folder / "bare", timeout=0)
        follower = make()
        checkpoint = tf.train.Checkpoint(model=follower)
        found = evaluator.follow(follower, self.folder / "bare", checkpoint=checkpoint, timeout=0)
        self.assertAllClose(found[1]["mae"], np.abs(trained(ids)).mean())

        whole = tf.train.Checkpoint(model=trained, vocabularies=wb.distribute.Vocabularies(trained))
        manager = tf.train.CheckpointManager(whole, self.folder / "whole", 3)
        for step in 3, 6:
            expected[step] = {"mae": np.abs(adapt(trained, ids[:step])(ids)).mean()}
            manager.save(step)
        self.assertAllClose(evaluator.follow(follower, self.folder / "whole", timeout=0), expected)

    def test_new_statistics_are_used_and_the_vocabularies_are_hashed_once(self):
        model = helpers.sequential((3,), keras.layers.Normalization())
        evaluator = self.evaluator(rows(X[:, :3], Y))
        for step in 1, 2:
            model.layers[0].adapt(step * X[:, :3])
            with mock.patch.object(_assets, "description", wraps=_assets.description) as hashed:
                results = evaluator.evaluate(model, step)
            self.assertAllClose(results["mae"], np.abs(model(X[:, :3]) - Y).mean())
            hashed.assert_called_once()

    def test_another_order_counts_no_example_twice(self):
        self.interrupt(lambda: self.evaluator().evaluate(self.model, 1))
        with self.assertWarnsRegex(UserWarning, "another order"):
            results = self.evaluator(rows(X[::-1], Y[::-1])).evaluate(self.model, 1)
        self.assertAllClose(results, mae(self.model))

    @helpers.quick
    def test_damaged_state_is_dropped(self):
        evaluator, path = self.evaluator(), self.folder / "eval" / "step_1" / "state.json"
        self.interrupt(lambda: evaluator.evaluate(self.model, 1))
        whole = path.read_bytes()
        edited = whole.replace(b'"batches": 4', b'"batches": 2')
        records.write(str(path), json.loads(whole)["record"] | {"state": []})
        misfit = path.read_bytes()
        for damaged in b"", whole[:-9], edited, misfit, b"[]", b"\xff" * 9, b'{"version": 1}':
            shutil.rmtree(path.parent)
            path.parent.mkdir()
            path.write_bytes(damaged)
            with self.assertWarnsRegex(UserWarning, "state.json is damaged"):
                self.assertAllClose(evaluator.evaluate(self.model, 1), mae(self.model))

    @helpers.quick
    def test_format_1_opens_and_a_newer_one_is_left_alone(self):
        shutil.copytree(FORMATS / "evaluated_v1", self.folder / "eval" / "step_1")
        results = self.folder / "eval" / "step_1" / "results.json"
        kept = shutil.move(results, self.folder)
        self.assertAllClose(self.evaluator().evaluate(self.model, 1), mae(self.model))
        shutil.move(kept, results)
        self.assertAllClose(self.evaluator().evaluate(self.model, 1), mae(self.model))
        self.assertEqual(self.batches, 4)
        results.write_text('{"version": 2}')
        with self.assertRaisesRegex(ValueError, "Upgrade weightbook"):
            self.evaluator().evaluate(self.model, 1)

    def test_as_a_callback_it_finishes_an_evaluation_that_was_interrupted(self):
        def fit():
            self.model.compile("sgd", "mse")
            backup = keras.callbacks.BackupAndRestore(self.folder / "backup")
            callbacks = [backup, self.evaluator().callback(every=2)]
            return self.model.fit(X, Y, epochs=4, verbose=0, callbacks=callbacks).history

        self.interrupt(fit)
        self.assertAllClose(fit()["eval_mae"], [mae(self.model)["mae"]])
        self.assertEqual(self.batches, 4 + 8)
        self.assertLen(list(self.folder.glob("eval/step_[24]/results.json")), 2)

    def test_follows_a_checkpoint_manager(self):
        trained, expected = classifier(), {}
        trained.compile("adam", "mse")
        manager = tf.train.CheckpointManager(
            tf.train.Checkpoint(model=trained), self.folder / "c", 3
        )

        def save(*steps):
            for step in steps:
                trained.train_on_batch(X, Y)
                expected[step] = mae(trained)
                manager.save(step)

        save(5, 10)
        os.remove(self.folder / "c" / "ckpt-5.index")  # As if the manager were deleting it.
        del expected[5]
        trainer = threading.Thread(target=lambda: (time.sleep(1), save(20)))
        trainer.start()
        results = self.evaluator().follow(self.model, self.folder / "c", until=20)
        trainer.join()
        self.assertAllClose(results, expected)
        self.assertEqual(self.evaluator().follow(self.model, self.folder / "c", timeout=0), results)
        self.assertEqual(self.batches, 16)
        with self.assertRaisesRegex(ValueError, "does not fit the model"):
            other = tf.train.Checkpoint(net=self.model)
            self.evaluator().follow(self.model, self.folder / "c", checkpoint=other, timeout=0)

    @parameterized.parameters(
        ({"dataset": (X, Y)}, "must be a tf.data.Dataset"),
        ({"dataset": lambda: rows(X)}, r"must give \(x, y\)"),
        ({"dataset": lambda: rows().repeat()}, "never ends"),
        ({"dataset": lambda: rows().take(0)}, "has no batches"),
        ({"metrics": []}, "metrics is empty"),
        ({"metrics": ["nonsense"]}, "nonsense"),
        ({"save_every": 0}, "save_every must be"),
        ({"name": "../up"}, "name must be"),
        ({"step": 1.5}, "step must be"),
        ({"model": keras.Sequential}, "built Keras model"),
    )
    def test_bad_arguments(self, changes, message):
        arguments = {"dataset": rows(), "metrics": "mae", "directory": self.folder}
        arguments |= {
            name: value() if callable(value) else value for name, value in changes.items()
        }
        model, step = arguments.pop("model", self.model), arguments.pop("step", 0)
        with self.assertRaisesRegex(ValueError, message):
            CheckpointedEvaluator(**arguments).evaluate(model, step)

    def test_real_kills_at_every_point(self):
        output = helpers.python("-m", "tests.distribute.programs.killed", self.folder).stdout
        points, seen, finished = [], collections.Counter(), 0
        for event in map(json.loads, output.splitlines()):
            if "batch" in event:
                seen[event["batch"]] += 1
            elif "killed at" in event:
                points.append(event["killed at"])
            else:
                self.assertAllClose(event["results"], {"mse": np.mean(killed.X**2)})
                self.assertEqual(event["files"], ["results.json"])
                self.assertLen(seen, killed.BATCHES)
                self.assertLessEqual(sum(seen.values()), killed.BATCHES + killed.SAVE_EVERY)
                seen, finished = collections.Counter(), finished + 1
        self.assertEqual(finished, len(points) + 1)
        expected = {"batch": 5, "before replace": 4, "after replace": 4}
        self.assertEqual(
            collections.Counter(points), expected | {"before remove": 1, "after remove": 1}
        )


if __name__ == "__main__":
    tf.test.main()
