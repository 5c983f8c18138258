"""Split labelled texts without leaks."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from tokmix_lens.data.labels import as_column
from tokmix_lens.stats.same_text import FEWEST_TO_SPLIT, exact_repeats, joined, same_text

PARTS = ("train", "validation", "test")
_MOST_CLUSTERS_BALANCED = 5000


class Partition(NamedTuple):
    """Each row's part and cluster, and how many rows were joined to another for their text."""

    parts: np.ndarray
    clusters: np.ndarray
    n_joined: int


def clusters_of(
    texts: Sequence[Any], groups: Any, ids: Sequence[Any] | None = None, class_ids: np.ndarray | None = None
) -> np.ndarray:
    """Number the rows so that a group, and texts that `same_text` joins, share one: a cluster."""
    return with_groups(same_text(texts, ids, class_ids), groups)


def with_groups(clusters: np.ndarray, groups: Any) -> np.ndarray:
    """Join the clusters that share one of a user's `groups`, if there are any."""
    if groups is None:
        return clusters
    return joined(clusters, as_column(groups, len(clusters), "groups").factorize()[0])


def say_joined(clusters: np.ndarray, groups: Any, where: str = "") -> int:
    """Say how many rows, or groups, were joined to another for their text."""
    given = len(clusters) if groups is None else as_column(groups, len(clusters), "groups").nunique()
    if (count := given - len(np.unique(clusters))) > 0:
        warnings.warn(
            f"{where}{count:,} of {given:,} {'texts' if given == len(clusters) else 'groups'} were joined to "
            "another, since their text is the same or nearly so. They stay on one side of the split.",
            stacklevel=6,
        )
    return count


def linked_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From the clusters of their two words, number pairs so that those linked by shared words share one."""
    return joined(np.append(first, second), np.tile(np.arange(len(first)), 2))[: len(first)]


def halve_clusters(clusters: np.ndarray, class_ids: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A mask of every other cluster. They take turns within each class, so both sides get each class."""
    table = pd.DataFrame({"cluster": clusters, "class_id": class_ids}).iloc[random.permutation(len(clusters))]
    first = table.drop_duplicates("cluster")
    return np.isin(clusters, first["cluster"][first.groupby("class_id").cumcount() % 2 == 1])


def draw_clusters(
    clusters: np.ndarray, class_ids: np.ndarray, share: float, random: np.random.Generator
) -> np.ndarray:
    """A mask of whole clusters, drawn so that each class keeps about `share` of its rows."""
    table = pd.DataFrame({"cluster": clusters, "class_id": class_ids}).iloc[random.permutation(len(clusters))]
    each = table.groupby("cluster")["class_id"].agg(["first", "size"])
    each = each.iloc[random.permutation(len(each))]
    sizes = each.groupby("first")["size"]
    before = sizes.cumsum() - each["size"]
    return np.isin(clusters, each.index[before < share * sizes.transform("sum")])


def shuffled_labels(class_ids: np.ndarray, clusters: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Labels that say nothing of their rows. If each cluster has one label, it still has."""
    _, first, inverse = np.unique(clusters, return_index=True, return_inverse=True)
    if (class_ids[first][inverse] == class_ids).all():
        return random.permutation(class_ids[first])[inverse]
    return random.permutation(class_ids)


def subsample(table: pd.DataFrame, max_rows: int | None, seed: int) -> pd.DataFrame:
    """About `max_rows` of a labelled table, with groups whole and the classes in proportion."""
    if max_rows is None or len(table) <= max_rows:
        return table.reset_index(drop=True)
    class_ids = table["label"].factorize()[0]
    clusters = clusters_of(table["text"].tolist(), table.get("group"), None, class_ids)
    kept = draw_clusters(clusters, class_ids, max_rows / len(table), np.random.default_rng(seed))
    return table[kept].reset_index(drop=True)


def partition(
    texts: Sequence[Any],
    classes: np.ndarray,
    class_ids: np.ndarray,
    groups: Any,
    seed: int,
    *,
    ids: Sequence[Any] | None = None,
) -> Partition:
    """About 60% train, 20% validation and 20% test, with the classes in proportion and clusters whole."""
    clusters = clusters_of(texts, groups, ids, class_ids)
    sizes = pd.Series(clusters).groupby(class_ids).nunique()
    if sizes.min() < FEWEST_TO_SPLIT:
        raise ValueError(
            f"Each class needs at least {FEWEST_TO_SPLIT} different texts or groups to be split three ways, "
            f"but {classes.tolist()[sizes.idxmin()]!r} has {sizes.min()}. Texts that are nearly equal, or "
            "equal once they are cut to max_length, count as one. Add texts, or drop that class."
        )
    # Balancing clusters one by one is slow, and thousands of them balance by chance. But a seed's split must
    # not change, so data without near repeats are always balanced one by one.
    if _MOST_CLUSTERS_BALANCED < clusters.max() < with_groups(exact_repeats(texts), groups).max():
        parts = _drawn_parts(clusters, class_ids, seed)
    else:
        parts = _balanced_parts(clusters, class_ids, seed)
    for part in PARTS:
        if absent := set(range(len(classes))) - set(class_ids[parts == part]):
            raise ValueError(
                f"With groups kept whole, class {classes.tolist()[min(absent)]!r} has no {part} rows. "
                "Use smaller groups, or another seed."
            )
    return Partition(parts, clusters, say_joined(clusters, groups))


def _balanced_parts(clusters: np.ndarray, class_ids: np.ndarray, seed: int) -> np.ndarray:
    splitter = StratifiedKFold if len(set(clusters)) == len(clusters) else StratifiedGroupKFold
    parts = np.empty(len(clusters), dtype=object)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        folds = splitter(5, shuffle=True, random_state=seed).split(class_ids, class_ids, clusters)
        for fold, (_, rows) in enumerate(folds):
            parts[rows] = PARTS[max(0, fold - 2)]
    return parts


def _drawn_parts(clusters: np.ndarray, class_ids: np.ndarray, seed: int) -> np.ndarray:
    random, parts = np.random.default_rng(seed), np.full(len(clusters), "train", dtype=object)
    for part, share in (("test", 1 / 5), ("validation", 1 / 4)):
        rest = np.flatnonzero(parts == "train")
        parts[rest[draw_clusters(clusters[rest], class_ids[rest], share, random)]] = part
    return parts
