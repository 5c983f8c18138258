"""Two-class probing tasks, split so that no text is both learnt from and tested on."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tokmix_lens.core.checks import listing
from tokmix_lens.data.examples import sentiment_examples
from tokmix_lens.data.labelled import read_labelled
from tokmix_lens.data.labels import as_column

_FEWEST = 4


class Split(NamedTuple):
    """Tables of `text`, a boolean `label`, and `group`."""

    train: pd.DataFrame
    test: pd.DataFrame
    shifted: bool
    """Whether the test rows come from another distribution."""


def named_tasks(tasks: Any) -> dict[str, Any]:
    """Tasks by name with their files read: from a dict, a list or a single one. None gives our own."""
    if tasks is None:
        return {"sentiment": sentiment_examples()}
    if isinstance(tasks, str | os.PathLike | pd.DataFrame | tuple):
        tasks = [tasks]
    if isinstance(tasks, list):
        names = [Path(task).stem if isinstance(task, str | os.PathLike) else "task" for task in tasks]
        tasks = {
            name + f" {i}" * (names.count(name) > 1): task
            for i, (name, task) in enumerate(zip(names, tasks, strict=True))
        }
    if not isinstance(tasks, Mapping):
        raise TypeError(f"tasks must be a dict of tables or files by name, but is a {type(tasks).__name__}.")
    return {name: _read(task) for name, task in tasks.items()}


def _read(task: Any) -> Any:
    if isinstance(task, tuple) and len(task) == 2:
        return tuple(map(_read, task))
    return read_labelled(task) if isinstance(task, str | os.PathLike) else task


def split_task(name: str, task: Any, n_train: int, n_test: int, seed: int) -> Split:
    """At most this many rows on each side, as evenly from the two classes as they allow.

    A `(train, test)` pair is a shifted task, and gets four times the training rows. Anything else is cut in
    two.
    """
    random = np.random.default_rng(seed)
    if shifted := isinstance(task, tuple) and len(task) == 2:
        train, test = (_cleaned(name, part) for part in task)
        if set(test["label"]) != set(train["label"]):
            raise ValueError(
                f"Task {name!r} is trained on the labels {listing(sorted(set(train['label'])))} and tested "
                f"on {listing(sorted(set(test['label'])))}. Spell them alike."
            )
        if (shared := train["group"].isin(test["group"]) & ~train["text"].isin(test["text"])).any():
            warnings.warn(
                f"Task {name!r}: {shared.sum()} training rows share a group with a test row, and are left "
                "out.",
                stacklevel=4,
            )
        train = train[~shared & ~train["text"].isin(test["text"])]
    else:
        table = _cleaned(name, task)
        # Groups take turns within each class, so that both sides get both classes.
        first = table.iloc[random.permutation(len(table))].drop_duplicates("group")
        tested = table["group"].isin(first["group"][first.groupby("label").cumcount() % 2 == 1])
        train, test = table[~tested], table[tested]
    classes = sorted({*train["label"], *test["label"]})
    sides = []
    for side, most in ((train, n_train * (4 if shifted else 1)), (test, n_test)):
        side = side.iloc[random.permutation(len(side))]
        side = side[side.groupby("label").cumcount() < most // 2]
        if (fewest := min(int((side["label"] == label).sum()) for label in classes)) < _FEWEST:
            raise ValueError(
                f"Task {name!r} needs {_FEWEST} texts of each class on each side of its split, but one has "
                f"{fewest}. Add texts or groups."
            )
        sides.append(side.assign(label=side["label"] == classes[1]))
    return Split(sides[0], sides[1], shifted)


def without_repeats(table: pd.DataFrame) -> pd.DataFrame:
    """Each text once. One that has both labels can't be learnt, and goes."""
    same = table["text"].str.strip()
    return table[~same.duplicated() & (table["label"].groupby(same).transform("nunique") == 1)]


def _cleaned(name: str, given: Any) -> pd.DataFrame:
    table = (
        given.rename(columns=lambda column: str(column).strip().casefold())
        if isinstance(given, pd.DataFrame)
        else None
    )
    if table is None or not {"text", "label"} <= set(table.columns):
        found = type(given).__name__ if table is None else f"table of {listing(given.columns)}"
        raise ValueError(
            f"Task {name!r} must be a file or a DataFrame with text and label, but is a {found}."
        )
    used = [column for column in ("text", "label", "group") if column in table]
    table = pd.DataFrame(
        {column: as_column(table[column], len(table), f"{column} of {name!r}").astype(str) for column in used}
    )
    kept = without_repeats(table)
    if len(kept) < len(table):
        warnings.warn(
            f"Task {name!r}: {len(table) - len(kept)} of {len(table)} rows repeat a text, and are left out.",
            stacklevel=5,
        )
    if kept["label"].nunique() != 2:
        raise ValueError(
            f"Task {name!r} must have two classes, but has {listing(kept['label'].unique())}. Make a task "
            "for each class against the rest."
        )
    return kept if "group" in kept else kept.assign(group=kept["text"])
