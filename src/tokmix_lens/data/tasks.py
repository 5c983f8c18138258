"""Two-class probing tasks, split so that no text is both learnt from and tested on."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tokmix_lens.core.checks import listing
from tokmix_lens.data.examples import sentiment_examples
from tokmix_lens.data.labelled import group_names, read_labelled
from tokmix_lens.data.labels import as_column, composed
from tokmix_lens.stats.splits import halve_units, say_joined, units_of

_FEWEST = 4
Reader = Callable[[list[str]], list[Any]]


class Split(NamedTuple):
    """Tables of `text`, a boolean `label`, and `group`, which texts that are nearly equal share too."""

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


def split_task(
    name: str, task: Any, n_train: int, n_test: int, seed: int, read: Reader | None = None
) -> Split:
    """At most this many rows on each side, as evenly from the two classes as they allow.

    A `(train, test)` pair is a shifted task, and gets four times the training rows. Anything else is cut in
    two. `read` gives texts' token ids as the model will read them.
    """
    if shifted := isinstance(task, tuple) and len(task) == 2:
        train, test = (_cleaned(name, part) for part in task)
        if set(test["label"]) != set(train["label"]):
            raise ValueError(
                f"Task {name!r} is trained on the labels {listing(sorted(set(train['label'])))} and tested "
                f"on {listing(sorted(set(test['label'])))}. Spell them alike."
            )
        table = pd.concat(
            [train[~train["text"].isin(test["text"])].assign(tested=False), test.assign(tested=True)]
        )
    else:
        table = _cleaned(name, task)
    given, sizes = table["group"], (n_train * (4 if shifted else 1), n_test)
    sides = _sides(table, sizes, seed)
    # Reading all of a large task is slow, so that is done only if the rows that were drawn hold twins.
    drawn = pd.concat(sides)
    if len(drawn) and len(set(_units(drawn, read))) < drawn["group"].nunique():
        table = table.assign(group=_units(table, read))
        say_joined(table["group"].to_numpy(), given, f"Task {name!r}: ")
        sides = _sides(table, sizes, seed)
    if shifted and (left_out := _leaking(table).sum()):
        warnings.warn(
            f"Task {name!r}: {left_out} training rows share a group or nearly their text with a test row, "
            "and are left out.",
            stacklevel=4,
        )
    classes = sorted(set(table["label"]))
    if (fewest := min(int((side["label"] == label).sum()) for side in sides for label in classes)) < _FEWEST:
        raise ValueError(
            f"Task {name!r} needs {_FEWEST} texts of each class on each side of its split, but one has "
            f"{fewest}. Texts that are nearly equal, or equal once they are cut to max_length, stay on one "
            "side. Add texts or groups."
        )
    train, test = (
        side[["text", "label", "group"]].assign(label=side["label"] == classes[1]) for side in sides
    )
    return Split(train, test, shifted)


def _units(table: pd.DataFrame, read: Reader | None) -> np.ndarray:
    texts = table["text"].tolist()
    return units_of(texts, table["group"], read(texts) if read else None, table["label"].factorize()[0])


def _leaking(table: pd.DataFrame) -> pd.Series:
    """A shifted task's training rows that share a group with a test row."""
    return ~table["tested"] & table["group"].isin(table["group"][table["tested"]])


def _sides(table: pd.DataFrame, sizes: tuple[int, int], seed: int) -> list[pd.DataFrame]:
    random = np.random.default_rng(seed)
    if "tested" in table:
        table = table[~_leaking(table).to_numpy()]
        tested = table["tested"].to_numpy()
    else:
        tested = halve_units(table["group"].factorize()[0], table["label"].factorize()[0], random)
    sides = [side.iloc[random.permutation(len(side))] for side in (table[~tested], table[tested])]
    return [
        side[side.groupby("label").cumcount() < most // 2] for side, most in zip(sides, sizes, strict=True)
    ]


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
    table = table.rename(columns=dict.fromkeys(group_names(table.columns)[:1], "group"))
    used = [column for column in ("text", "label", "group") if column in table]
    table = pd.DataFrame(
        {column: as_column(table[column], len(table), f"{column} of {name!r}").astype(str) for column in used}
    )
    table["label"] = table["label"].map(composed)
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
