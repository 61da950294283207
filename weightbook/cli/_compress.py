"""`weightbook compress`."""

import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from weightbook import clustering
from weightbook.cli import _models
from weightbook.clustering import _wrapper


def run(
    model: str,
    imports: Sequence[str],
    bits: int,
    per_channel: bool,
    preserve_sparsity: bool,
    min_size: int,
    skip: Sequence[str],
    **output_options: Any,
) -> None:
    output = _models.Output(**output_options)
    if preserve_sparsity and bits < 2:
        raise ValueError("--preserve-sparsity takes one cluster, so it needs --bits 2 or more.")
    print(f"Opening {model}", flush=True)
    source = _models.load(model, imports)
    if _wrapper.wrappers(source):
        raise ValueError(f"{model} is already clustered. Use `weightbook export` to pack it.")
    context = contextvars.copy_context()
    context.run(_wrapper.progress.set, _printed)
    clustered = context.run(
        clustering.cluster_weights,
        source,
        2**bits,
        cluster_per_channel=per_channel,
        preserve_sparsity=preserve_sparsity,
        min_size=min_size,
        overrides=dict.fromkeys(skip),
        in_place=True,
    )
    output.write(clustered)


def _printed(keys: list[str]) -> Iterator[str]:
    for i, key in enumerate(keys, 1):
        print(f"Clustering {i}/{len(keys)}: {_models.printable(key)}", flush=True)
        yield key
