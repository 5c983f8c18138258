"""Capture word pairs and tasks once, for any number of dictionaries at one site."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from tqdm.auto import tqdm

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.checks import check_count
from tokmix_lens.data.pairs import read_pairs
from tokmix_lens.data.tasks import named_tasks, split_task
from tokmix_lens.hooks.attach import host_of
from tokmix_lens.hooks.capture import capture, reading_like
from tokmix_lens.hooks.prompts import encode_items, length_limit
from tokmix_lens.hooks.slots import attached_hooks_aside

Given = Activations | Float[Tensor, "n d_model"]


class ConceptRows(NamedTuple):
    """One concept. Row `i` of `source` and of `target` are a pair."""

    name: str
    source: Given
    target: Given
    repeated: Bool[np.ndarray, "n"] | None = None
    """Pairs that have come before. Held-out figures leave them out."""
    groups: Int[np.ndarray, "n"] | None = None
    """Equal for pairs that are linked by shared words, which stay on one side of a split."""

    def splits(
        self, share: float, count: int, random: np.random.Generator
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Numbers of pairs to fit on, about this `share`, and to test on. Empty if there is no way."""
        pairs = np.arange(len(self.source)) if self.repeated is None else np.flatnonzero(~self.repeated)
        group = pd.factorize(pairs if self.groups is None else self.groups[pairs])[0]
        sizes, found = np.bincount(group), []
        for _ in range(20 * count):
            order = random.permutation(len(sizes))
            fitted = np.isin(group, order[sizes[order].cumsum() - sizes[order] / 2 <= share * len(pairs)])
            if min(fitted.sum(), (~fitted).sum()) >= min(2, round((1 - share) * len(pairs))):
                found.append((pairs[fitted], pairs[~fitted]))
            if len(found) == count:
                return found
        warnings.warn(
            f"The pairs of {self.name!r} share so many words that none can be held out, so held-out figures "
            "leave it out.",
            stacklevel=3,
        )
        return []


@dataclass(frozen=True, eq=False)
class TaskRows:
    """One two-class task, already split."""

    name: str
    train: Given
    train_labels: Bool[Tensor, "n_train"]
    test: Given
    test_labels: Bool[Tensor, "n_test"]
    shifted: bool = False
    test_groups: Int[np.ndarray, "n_test"] | None = None
    """Numbered from 0, and equal for test rows that are not independent."""

    def __repr__(self) -> str:
        return f"TaskRows({self.name!r}, {len(self.train)} rows to train on, {len(self.test)} to test on)"


@attached_hooks_aside()
def capture_pairs(model: Any, pairs: Any = None, **options: Any) -> list[ConceptRows]:
    """The last token's row for each bare word.

    `pairs` is what `read_pairs` takes. The options go to `capture`, which needs `like=` or `site=`.
    """
    table = read_pairs(pairs)
    numbers, words = pd.concat([table["source"], table["target"]]).factorize()
    acts, numbers = capture(model, list(words), pool="last", **options), numbers.reshape(2, -1)
    concepts = []
    for name, rows in table.groupby("concept", sort=False):
        source, target = numbers[:, rows.index]
        links = coo_array((np.ones(len(rows)), (source, target)), shape=(len(words), len(words)))
        groups = connected_components(links, directed=False)[1][source]
        concepts.append(
            ConceptRows(str(name), acts[source], acts[target], rows.duplicated().to_numpy(), groups)
        )
    return concepts


@attached_hooks_aside()
def capture_tasks(
    model: Any,
    tasks: Any = None,
    *,
    like: Any = None,
    site: Any = None,
    bos: bool | None = None,
    max_length: int | None = None,
    n_train: int = 256,
    n_test: int = 256,
    seed: int = 0,
    progress: bool = True,
) -> list[TaskRows]:
    """Split tasks without leaks, and capture each text's last token. A long text keeps its end.

    Args:
        model: A model from any host.
        tasks: By name: a DataFrame or file with `text`, `label` and optionally `group`, or a `(train, test)`
            pair of them for a shifted task. By default, the shipped sentiment sentences.
        like: As in `capture`.
        site: As in `capture`.
        bos: As in `capture`.
        max_length: As in `capture`.
        n_train: The most training rows of a task. A shifted one gets four times as many.
        n_test: The most test rows of a task.
        seed: Fixes the splits.
        progress: Show a bar when the job takes more than a second.
    """
    host = host_of(model)
    site, bos, max_length = reading_like(host, like, site, bos, max_length)
    limit, sizes = (
        length_limit(host, max_length),
        (check_count("n_train", n_train), check_count("n_test", n_test)),
    )
    named = named_tasks(tasks)
    splits, captured = {name: split_task(name, task, *sizes, seed) for name, task in named.items()}, []

    def ids(table: pd.DataFrame) -> list[tuple[int, ...]]:
        rows = encode_items(host, table["text"].tolist(), table.index, False, bos, None).rows
        return [
            (*row[:bos], *row[bos + len(row) - limit :]) if limit and len(row) > limit else (*row,)
            for row in rows
        ]

    for name, split in tqdm(
        splits.items(), desc="capture", unit="task", delay=1, leave=False, disable=not progress
    ):
        train, test = ids(split.train), ids(split.test)
        known = set(train)  # Texts that differ only in what was cut are the same to the model.
        unseen = np.array([row not in known for row in test])
        labels = [
            torch.tensor(side.to_numpy()) for side in (split.train["label"], split.test["label"][unseen])
        ]
        if labels[1].all() or not labels[1].any():
            raise ValueError(
                f"Cut to {limit} tokens, task {name!r} has no test texts of some class left. Raise "
                "max_length."
            )
        acts = capture(model, train + test, site, bos=bos, max_length=limit, progress=False)
        captured.append(
            TaskRows(
                name,
                acts[: len(train)],
                labels[0],
                acts[len(train) :][unseen],
                labels[1],
                split.shifted,
                split.test["group"][unseen].factorize()[0],
            )
        )
    return captured


def as_seen(rows: Given) -> Float[Tensor, "n d_model"]:
    """Rows for a supervised probe: in the model's own units, without what it ignores."""
    return (
        rows.origin.as_seen(rows.tensor)
        if isinstance(rows, Activations)
        else torch.as_tensor(rows).cpu().float()
    )


@torch.no_grad()
def codes_of(dictionary: Any, rows: Given) -> Float[Tensor, "n n_codes"]:
    """The codes of rows, left on the dictionary's device."""
    return dictionary.on_rows(
        dictionary.encode_rows, dictionary.read(rows).to(dictionary.decoder.device)
    ).float()


def checked(items: Any, kind: type, maker: str) -> list[Any]:
    """A list of `ConceptRows` or of `TaskRows`."""
    items = [items] if isinstance(items, kind) else items
    if not isinstance(items, list) or not items or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"Wanted what {maker}(model, ..., like=dictionary) returns, but got {items!r:.60}.")
    return items
