"""What was clustered and what was left alone."""

import dataclasses

import keras

from weightbook import _model, _stacking, _wrappers
from weightbook._base import terminal
from weightbook.clustering import _wrapper


@dataclasses.dataclass(frozen=True)
class Report:
    """What `report` returns. It prints as a table with a row for each weight.

    >>> wb.clustering.report(wb.cluster_weights(model, 4, min_size=100)).skipped["logits/kernel"]
    'fewer than min_size=100 values'

    Attributes:
        clustered: For each clustered weight's key, its settings in words.
        skipped: For each other weight's key, why it was left alone.
    """

    clustered: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        # Both parts are laid out as one table, so that their columns line up.
        rows = [*self.clustered.items(), *self.skipped.items()]
        lines = terminal.format_table(rows, indent=2).splitlines()
        lines.insert(len(self.clustered), f"Skipped ({len(self.skipped)})")
        return "\n".join([f"Clustered ({len(self.clustered)})", *lines])


def report(model: keras.Layer) -> Report:
    """Says which weights of `model` are clustered and how, and why the others are not.

    >>> print(wb.clustering.report(wb.cluster_weights(model, 16, overrides={"logits": None})))
    Clustered (1)
      hidden/kernel  16 clusters (4-bit)
    Skipped (3)
      hidden/bias    bias
      logits/kernel  excluded by 'logits'
      logits/bias    bias
    """
    clustered = {key: _in_words(w) for key, w in _stacking.clustered_weights(model).items()}
    notes = (_wrapper.compression_record(model) or {}).get("notes", {})
    clustered |= {key: f"{words}; {notes[key]}" for key, words in clustered.items() if key in notes}
    reasons = {}
    for wrapper in (x for x in _wrappers.wrappers(model) if isinstance(x, _wrapper.ClusterWeights)):
        # A wrapper's keys start at its own layer, so the variable is what identifies a weight.
        settings = _wrappers.options_of(wrapper).by_key or {}
        for weight in _model.weights(wrapper):
            found = settings.get(weight.key, _stacking.Skipped("added after clustering"))
            reasons[id(weight.variable)] = getattr(found, "reason", "only pruned")
    skipped = {
        weight.key: reasons.get(id(weight.variable), "not in a ClusterWeights wrapper")
        for weight in _model.weights(model)
        if weight.key not in clustered
    }
    return Report(clustered, skipped)


def _in_words(clustered: _stacking.Clustered) -> str:
    words = clustered.spec.in_words()
    if clustered.settings.preserve_sparsity:
        words += ", zeros kept"
    return words if clustered.weight.variable.trainable else f"{words}, frozen"
