"""Split labelled texts without leaks."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from tokmix_lens.data.labels import as_column

PARTS = ("train", "validation", "test")


def units_of(texts: Sequence[Any], groups: Any) -> np.ndarray:
    """Number the rows so that a group, and repeats of a text in any letter case and spacing, share one."""
    n = len(texts)
    units = pd.Series([" ".join(str(text).casefold().split()) for text in texts]).factorize()[0]
    if groups is None:
        return units
    given = as_column(groups, n, "groups").factorize()[0]
    links = coo_array((np.ones(n), (units, n + given)), shape=(2 * n, 2 * n))
    return connected_components(links, directed=False)[1][units]


def draw_units(units: np.ndarray, codes: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
    """A mask of whole units, drawn so that each class keeps about `share` of its rows."""
    table = pd.DataFrame({"unit": units, "code": codes}).iloc[random.permutation(len(units))]
    each = table.groupby("unit")["code"].agg(["first", "size"])
    each = each.iloc[random.permutation(len(each))]
    sizes = each.groupby("first")["size"]
    before = sizes.cumsum() - each["size"]
    return np.isin(units, each.index[before < share * sizes.transform("sum")])


def shuffled_labels(codes: np.ndarray, units: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Labels that say nothing of their rows. If each unit has one label, it still has."""
    _, first, inverse = np.unique(units, return_index=True, return_inverse=True)
    if (codes[first][inverse] == codes).all():
        return random.permutation(codes[first])[inverse]
    return random.permutation(codes)


def subsample(table: pd.DataFrame, max_rows: int | None, seed: int) -> pd.DataFrame:
    """About `max_rows` of a labelled table, with groups whole and the classes in proportion."""
    if max_rows is None or len(table) <= max_rows:
        return table.reset_index(drop=True)
    units, codes = units_of(table["text"], table.get("group")), table["label"].factorize()[0]
    kept = draw_units(units, codes, max_rows / len(table), np.random.default_rng(seed))
    return table[kept].reset_index(drop=True)


def split_rows(
    texts: Sequence[Any], classes: np.ndarray, codes: np.ndarray, groups: Any, seed: int
) -> np.ndarray:
    """Name each row's part: about 60% train, 20% validation and 20% test, with the classes in proportion.

    A group stays in one part, and so do repeats of a text, in any letter case and spacing.
    """
    n = len(codes)
    units = units_of(texts, groups)
    sizes = pd.Series(units).groupby(codes).nunique()
    if sizes.min() < 5:
        raise ValueError(
            f"Each class needs at least 5 different texts or groups to be split three ways, but "
            f"{classes.tolist()[sizes.idxmin()]!r} has {sizes.min()}. Add texts, or drop that class."
        )
    folds = StratifiedKFold if len(set(units)) == n else StratifiedGroupKFold
    parts = np.empty(n, dtype=object)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        for fold, (_, rows) in enumerate(
            folds(5, shuffle=True, random_state=seed).split(codes, codes, units)
        ):
            parts[rows] = PARTS[max(0, fold - 2)]
    for part in PARTS:
        if absent := set(range(len(classes))) - set(codes[parts == part]):
            raise ValueError(
                f"With groups kept whole, class {classes.tolist()[min(absent)]!r} has no {part} rows. "
                "Use smaller groups, or another seed."
            )
    return parts
