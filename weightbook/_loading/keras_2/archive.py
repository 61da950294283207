"""Keras 2's .keras file. It stores a layer under the attributes and classes that lead to it."""

import collections
import contextlib
import json
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import h5py
import keras
import numpy as np

from weightbook._base import leftovers
from weightbook._loading.keras_2 import configs, hdf5, weights
from weightbook._loading.keras_2.building import Builder
from weightbook._loading.keras_2.refusals import Refusal


def load(path: str) -> keras.Model | None:
    """It is None if the file is for Keras 3 to open."""
    if not _is_keras_2(path):
        return None
    with (
        zipfile.ZipFile(path) as archive,
        leftovers.temporary_folder() as folder,
        # HDF5 seeks to and fro, which is slow in a zip file, and would pass by the checksum.
        h5py.File(archive.extract("model.weights.h5", folder), "r") as file,
    ):
        config, contents = configs.decode(archive.read("config.json")), hdf5.contents(file)
        for name in archive.namelist():
            if name.endswith("vocabulary.txt"):
                contents[name.removeprefix("assets/")] = archive.read(name)
        built = Builder(config)
        try:
            return weights.filled(built, _tree(contents))
        except Refusal:
            # A layer that nested models share is stored once, but its config often does not say so.
            with contextlib.suppress(Refusal):
                return weights.filled(Builder(config, shares_twins=True), _tree(contents))
            raise


def _is_keras_2(path: str) -> bool:
    with contextlib.suppress(zipfile.BadZipFile, KeyError), zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("metadata.json"))["keras_version"].startswith("2.")
    return False


def _tree(contents: dict[str, Any]) -> "_Folder":
    root = _Folder()
    for path, content in contents.items():
        root.at(path).content = content
    return root


class _Folder(weights.Place):
    def __init__(self) -> None:
        self.children: dict[str, _Folder] = collections.defaultdict(_Folder)
        self.content: Any = None

    def at(self, path: str) -> "_Folder":
        folder = self
        for name in re.split(r"[/\\]", path):  # On Windows, Keras 2 wrote backslashes.
            folder = folder.children[name]
        return folder

    def attribute(self, name: str) -> "_Folder | None":
        return self.children.get(name)

    def layers(self) -> "_Folder | None":
        return self.attribute("_layer_checkpoint_dependencies") or self.attribute("layers")

    def take(self, key: str, class_name: str) -> "_Folder | None":
        names = self._of_class(class_name)
        return self.children.pop(names[0]) if names else None

    def has_more(self, class_name: str) -> bool:
        return bool(self._of_class(class_name))

    def arrays(self, names: Sequence[Sequence[str]]) -> list[Any]:
        stored = self.at("vars").children
        return [stored[key].content for key in sorted(stored, key=int)]

    def vocabulary(self, is_inverted: bool) -> tuple[list[Any], Any]:
        tokens = re.split("\r?\n", self.at("vocabulary.txt").content.decode())
        idf_weights = self.at("vars/idf_weights").content
        return tokens, None if idf_weights is None else np.asarray(idf_weights)

    def _of_class(self, class_name: str) -> list[str]:
        """In order. They are like dense, dense_1 and dense_2, but some versions skip numbers."""
        letters = "_?".join(map(re.escape, class_name.rpartition(">")[2].replace("_", "").lower()))
        names = (n for n in self.children if re.fullmatch(rf"(private_*)?{letters}(_\d+)?", n))
        return sorted(names, key=lambda name: (len(name), name))
