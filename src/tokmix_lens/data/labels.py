"""Check labels and groups of any type, and number them."""

import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from tokmix_lens.core import limits
from tokmix_lens.core.messages import listing


def as_column(values: Any, n: int, name: str) -> pd.Series:
    """One value for each of `n` rows, by position, with none missing."""
    if values is None or isinstance(values, str | dict | set) or not hasattr(values, "__iter__"):
        raise ValueError(f"{name} must be a list or column of {n} values, but is {values!r:.60}.")
    if getattr(values, "ndim", 1) != 1:
        if tuple(values.shape[1:]) != (1,):
            raise ValueError(
                f"{name} must be one column, but has shape {tuple(values.shape)}. Give one for each row."
            )
        values = np.asarray(values)[:, 0]
    # Tensors hash by identity, so equal labels would become different classes.
    column = pd.Series([value.tolist() if isinstance(value, Tensor) else value for value in values])
    if not all(map(pd.api.types.is_hashable, column)):
        raise ValueError(f"{name} must have one value for each row, but holds lists. Flatten them.")
    if len(column) != n:
        raise ValueError(
            f"Lengths differ: there are {n} rows but {len(column)} {name}. Give one for each row."
        )
    blank = [isinstance(value, str) and not value.strip() for value in column]
    missing = column.isna() | np.array(blank, bool)
    if missing.any():
        raise ValueError(
            f"Every row needs a value in {name}, but {missing.sum()} of {n} are missing "
            f"(rows {listing(column.index[missing].tolist())}). Fill them in, or drop those rows."
        )
    return _spelt_one_way(column)


def composed(value: Any) -> Any:
    """A string in Unicode's composed form, NFC. macOS and some tools write an accent as a mark of its own."""
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def name_key(name: Any) -> str:
    """What a column's name or a word is looked up by, whatever its letter case and the space around it."""
    return composed(str(name)).strip().lstrip("\ufeff").casefold()


def _spelt_one_way(column: pd.Series) -> pd.Series:
    """Values that are the same text become one. Those that are spelt only one way stay as they were given."""
    if column.dtype.kind != "O":
        return column
    spellings = Counter(composed(value) for value in set(column) if isinstance(value, str))
    if max(spellings.values(), default=1) == 1:
        return column
    return column.map(lambda value: composed(value) if spellings[composed(value)] > 1 else value)


def number_labels(labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's index among them."""
    column = as_column(labels, n, "labels")
    try:
        class_ids, found = column.factorize(sort=True)
    except TypeError:  # Labels with no order, such as enum members.
        class_ids, found = column.factorize()
    if len(found) < 2:
        raise ValueError(f"At least two classes are needed, but every label is {listing(found)}: one class.")
    if n > 20 and len(found) > n / 2:
        raise ValueError(
            f"Labels must be classes, but {n} rows have {len(found)} different ones ({listing(found, 3)}). "
            "Check the label column; if it is a continuous score, put it in bins."
        )
    limits.check_limit(
        len(found), limits.CLASSES, "The number of classes", "Merge rare ones, or fit a few at a time."
    )
    return (found.astype(object) if found.dtype.kind in "mM" else found).to_numpy(), class_ids
