"""What was clustered and what was left alone."""

import dataclasses

from weightbook import _codebooks
from weightbook.clustering._grouped import GroupedWeight
from weightbook.clustering._weight import ClusteredWeight


@dataclasses.dataclass(frozen=True)
class Report:
    """Prints as a table with a row for each weight.

    Attributes:
        clustered: For each clustered weight's key, its settings in words.
        skipped: For each other weight's key, why it was left alone.
    """

    clustered: dict[str, str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        width = max(map(len, [*self.clustered, *self.skipped]), default=0)
        lines = []
        for title, rows in [("Clustered", self.clustered), ("Skipped", self.skipped)]:
            lines.append(f"{title} ({len(rows)})")
            lines += [f"  {key:<{width}}  {words}" for key, words in rows.items()]
        return "\n".join(lines)


def describe(weight: ClusteredWeight) -> str:
    k = weight.settings.number_of_clusters
    words = f"{k} clusters ({_codebooks.index_bits(k)}-bit)"
    if isinstance(weight, GroupedWeight):
        low, high, count = min(weight.group_bits), max(weight.group_bits), len(weight.group_bits)
        words = words if low == high else f"{2**low} to {k} clusters ({low}- to {high}-bit)"
        words += f" in each of {count} groups" * (count > 1) + ", scaled by channel"
    elif weight.axis is not None:
        words += f" in each of {weight.centroids.shape[0]} channels"
    if weight.settings.preserve_sparsity:
        words += ", zeros kept"
    return words if weight.variable.trainable else f"{words}, frozen"
