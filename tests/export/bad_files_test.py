"""A bad file gets an error that names it, runs nothing, and changes nothing."""

import copy
import json
import os
import pathlib
import zlib

import keras
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf
from absl.testing import parameterized
from keras import layers

import weightbook as wb
from tests import helpers
from weightbook import _report
from weightbook._packed_file import writer
from weightbook.export import load_packed, restore_checkpoint

# For a longer search: FUZZ_ROUNDS=20000 pytest tests/export/bad_files_test.py
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ODD_VALUES = [None, True, -1, 0, 1, 17, 2**31, 2**70, 1.5, "", "x", [], [-1], [2**40], [[]], {}]


def source(units=12):
    return helpers.sequential(
        (40,), layers.Dense(units, name="a"), layers.Dense(9, name="b"), layers.Dense(7, name="c")
    )


def clustered():
    model = source()
    model.weights[0].assign(np.maximum(helpers.normal(40, 12), 1.2))
    return wb.cluster_weights(model, 5, overrides={"b": {"cluster_per_channel": True}})


def places(node):
    """Each (container, key) in a JSON value."""
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


class Base(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.directory, self.target = helpers.temp_dir(self), source()
        self.untouched = wb.strip_clustering(self.target)

    def refused(self, load, path, message=""):
        with self.assertRaisesRegex((ValueError, OSError), message) as caught:
            load()
        self.assertIn(str(path), str(caught.exception))
        self.assertSameBits(self.target, self.untouched)
        return caught.exception


class PackedTest(Base):
    def setUp(self):
        super().setUp()
        self.path = self.directory / "model.safetensors"
        wb.export.save_packed(clustered(), self.path, entropy_coding=True, codebook_dtype="int8")
        self.data = self.path.read_bytes()
        self.tensors = safetensors.numpy.load_file(self.path)
        with safetensors.safe_open(self.path, "numpy") as file:
            self.manifest = json.loads(file.metadata()["weightbook"])
        self.config = json.loads(zlib.decompress(self.tensors["architecture"]))

    def assertRefused(self, message=""):
        error = self.refused(lambda: load_packed(self.path, self.target), self.path, message)
        if "fits another model" not in str(error):
            same = self.refused(lambda: wb.read_packed(self.path), self.path)
            self.assertEqual(repr(same), repr(error))

    def forge(self, manifest=None, config=None):
        """Writes a changed file whose checksums are right."""
        manifest, tensors = manifest or self.manifest, dict(self.tensors)
        text = json.dumps(config or self.config).encode()
        tensors["architecture"] = np.frombuffer(zlib.compress(text), "u1")
        if isinstance(manifest.get("crc32"), dict):
            for name in set(manifest["crc32"]) & set(tensors):
                manifest["crc32"][name] = writer.checksum(tensors[name])
        text = json.dumps(manifest)
        tensors["manifest.crc32"] = np.uint32([zlib.crc32(text.encode())])
        safetensors.numpy.save_file(tensors, self.path, {"weightbook": text})

    def test_a_file_rewritten_without_changes_still_loads(self):
        expected = load_packed(self.path)
        self.forge()
        self.assertSameBits(load_packed(self.path), expected)
        self.assertLen({entry["encoding"] for entry in self.manifest["weights"]}, 3)

    @helpers.quick
    def test_a_truncated_file(self):
        for length in 0, 5, 8, 100, len(self.data) - 200, len(self.data) - 1:
            self.path.write_bytes(self.data[:length])
            self.assertRefused("cut short")

    def test_any_flipped_bit(self):
        bits = np.random.default_rng(0).permutation(8 * len(self.data))
        for bit in bits[: 3 * ROUNDS]:
            data = bytearray(self.data)
            data[bit // 8] ^= 1 << bit % 8
            self.path.write_bytes(data)
            self.assertRefused()

    def test_any_manifest_loads_or_is_refused(self):
        rng, refusals = np.random.default_rng(0), 0
        for _ in range(ROUNDS):
            manifest = copy.deepcopy(self.manifest)
            options = [(node, key) for node, key in places(manifest) if len(node) < 40]
            node, key = options[rng.integers(len(options))]
            if rng.random() < 0.2:
                del node[key]
            else:
                node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
            self.forge(manifest)
            try:
                load_packed(self.path, self.target)
                self.target.set_weights(self.untouched.get_weights())
                _report.render_page(_report.summary_of_packed_file(str(self.path)))
            except ValueError as error:
                refusals += 1
                self.assertIn(str(self.path), str(error))
                self.assertSameBits(self.target, self.untouched)
        self.assertGreater(refusals, ROUNDS / 3)

    def test_any_architecture_loads_or_is_refused(self):
        rng, refusals = np.random.default_rng(0), 0
        for _ in range(ROUNDS // 3):
            config = copy.deepcopy(self.config)
            options = list(places(config))
            node, key = options[rng.integers(len(options))]
            node[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
            self.forge(config=config)
            try:
                self.assertLen(load_packed(self.path).weights, 6)
            except ValueError as error:
                refusals += 1
                self.assertIn(str(self.path), str(error))
        self.assertGreater(refusals, ROUNDS / 15)

    @helpers.quick
    def test_a_newer_file_asks_for_an_upgrade(self):
        self.forge(self.manifest | {"version": 7})
        self.assertRefused("format version 7.*Upgrade weightbook")
        self.manifest["weights"][0]["encoding"] = "groups"
        self.forge()
        self.assertRefused("a/kernel as 'groups'.*Upgrade weightbook")

    def test_a_file_of_another_format(self):
        self.target.save(self.directory / "m.keras")
        self.target.save_weights(self.directory / "m.weights.h5")
        for data, message in [
            ((self.directory / "m.keras").read_bytes(), "is a .keras or zip file"),
            ((self.directory / "m.weights.h5").read_bytes(), "is an HDF5 file"),
            (safetensors.numpy.save({"w": np.ones(3)}), "not one that weightbook packed"),
            (b"version https://git-lfs.github.com/spec/v1", "not a packed file"),
        ]:
            self.path.write_bytes(data)
            self.assertRefused(message)
        self.path.unlink()
        self.assertRefused("does not exist")

    def test_another_model(self):
        renamed = helpers.sequential((40,), layers.Dense(12, name="z"))
        for self.target, message in [
            (source(units=13), r"a/kernel is float32\(40, 12\) there and float32\(40, 13\) here"),
            (renamed, "the model has no a/kernel"),
        ]:
            self.untouched = wb.strip_clustering(self.target)
            self.assertRefused(f"fits another model: {message}")

    @parameterized.product(position=[0, 1, 2], shape=[[10**6, 10**6], [2**62, 2**62], [-40, -12]])
    def test_an_absurd_shape(self, position, shape):
        self.manifest["weights"][position]["shape"] = shape
        self.forge()
        self.refused(lambda: load_packed(self.path), self.path, "claims")

    def test_an_absurd_architecture(self):
        self.config["config"]["layers"][1]["config"]["units"] = 10**11
        self.forge()
        self.refused(lambda: load_packed(self.path), self.path, r"shape \(40, 100000000000\)")

    def test_an_index_beyond_the_centroids(self):
        self.tensors["c/kernel:indices"][:] = 255
        self.forge()
        self.assertRefused("an index of c/kernel is beyond its centroids")

    def test_an_asset_outside_its_folder(self):
        self.manifest["assets"] = [{"layer": 0, "name": "../escaped", "is_file": True}]
        self.tensors["asset.0"], self.manifest["crc32"]["asset.0"] = np.zeros(1, "u1"), 0
        self.forge()
        self.assertRefused("an asset named '../escaped'")

    @helpers.quick
    def test_no_code_runs_even_if_keras_would_allow_it(self):
        marker = str(self.directory / "ran")
        touch = layers.Lambda(lambda x, path=marker: (pathlib.Path(path).touch(), x)[1])
        with_lambda = keras.saving.serialize_keras_object(touch)

        def entry(module, name, config):
            return {"module": module, "class_name": name, "config": config, "registered_name": None}

        def calling(module, name):
            return entry("keras.layers", "Lambda", {"function": entry(module, "function", name)})

        keras.config.enable_unsafe_deserialization()
        self.addCleanup(keras.backend.clear_session)
        for layer, message in [
            (with_lambda, "a Python lambda"),
            ({"class_name": "Lambda", "config": {}}, "not in the form that save_packed writes"),
            (entry("keras.layers", "TFSMLayer", {"filepath": marker}), "a TFSMLayer"),
            (entry("keras.layers", "StringLookup", {"vocabulary": marker}), "a vocabulary file"),
            (calling("os", "system"), "system is unknown"),
            (calling("builtins", "exec"), "exec is unknown"),
            (calling("keras.utils", "get_file"), "get_file is unknown"),
            (calling("keras.applications", "ResNet50"), "ResNet50 is unknown"),
            (calling("keras.models", "load_model"), "load_model is unknown"),
            (entry("keras.src.legacy.preprocessing.image", "Iterator", {}), "Iterator is unknown"),
        ]:
            config = copy.deepcopy(self.config)
            config["config"]["layers"].append(layer)
            self.forge(config=config)
            self.refused(lambda: load_packed(self.path), self.path, message)
        self.assertFalse(os.path.exists(marker))


class CheckpointTest(Base):
    def setUp(self):
        super().setUp()
        self.prefix = wb.export.save_checkpoint(clustered(), self.directory / "model")

    def assertRefused(self, message=""):
        self.refused(lambda: restore_checkpoint(self.target, self.prefix), self.prefix, message)

    def forge(self, other_tensors=(), **changes):
        """Writes the checkpoint again, with these tensors and fields of its manifest changed."""
        reader = tf.train.load_checkpoint(self.prefix)
        tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        tensors.update(other_tensors)
        manifest = json.loads(tensors["weightbook.manifest"]) | changes
        tensors["weightbook.manifest"] = json.dumps(manifest)
        tf.raw_ops.SaveV2(
            prefix=self.prefix,
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )
        return manifest

    @parameterized.parameters("index", "data-00000-of-00001")
    def test_a_file_that_is_truncated_altered_or_missing(self, suffix):
        file, expected = pathlib.Path(f"{self.prefix}.{suffix}"), source()
        restore_checkpoint(expected, self.prefix)
        data, refusals = file.read_bytes(), 0
        for bit in np.random.default_rng(0).integers(8 * len(data), size=ROUNDS // 3):
            flipped = bytearray(data)
            flipped[bit // 8] ^= 1 << bit % 8
            file.write_bytes(flipped)
            try:
                restore_checkpoint(self.target, self.prefix)
            except ValueError as error:
                refusals += 1
                self.assertIn(f"{self.prefix} is damaged", str(error))
                self.assertSameBits(self.target, self.untouched)
            else:  # The index has padding that TensorFlow never reads.
                self.assertSameBits(self.target, expected)
                self.target.set_weights(self.untouched.get_weights())
        self.assertGreater(refusals, ROUNDS / 5)
        for length in 0, len(data) // 2, len(data) - 1:
            file.write_bytes(data[:length])
            self.assertRefused("is damaged")
        file.unlink()
        self.assertRefused()

    def test_a_newer_checkpoint_asks_for_an_upgrade(self):
        self.forge(version=5)
        self.assertRefused("format version 5.*Upgrade weightbook")

    def test_an_absurd_shape(self):
        weights = self.forge()["weights"]
        weights[0]["shape"] = [10**6, 10**6]
        self.forge(weights=weights)
        self.assertRefused("fits another model")

    def test_a_tensor_of_the_wrong_size_or_an_index_beyond_the_centroids(self):
        centroids = tf.train.load_variable(self.prefix, "b/kernel/centroids")
        for damaged, message in [
            (centroids[:-1], r"b/kernel/centroids claims the shape \[8, 5\]"),
            (centroids[:, :2], "an index of b/kernel is beyond its centroids"),
        ]:
            self.forge({"b/kernel/centroids": damaged})
            self.assertRefused(message)

    def test_a_checkpoint_from_tf_train(self):
        tf.train.Checkpoint(source()).write(self.prefix)
        self.assertRefused("not written by save_checkpoint")

    def test_another_model(self):
        self.target = source(units=13)
        self.untouched = wb.strip_clustering(self.target)
        self.assertRefused("fits another model: a/kernel")


if __name__ == "__main__":
    tf.test.main()
