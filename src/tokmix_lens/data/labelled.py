"""Read labelled texts, from whatever holds them."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.core.messages import argument, listing
from tokmix_lens.data.delimited import Padded
from tokmix_lens.data.labels import composed, name_key
from tokmix_lens.data.table_readers import Sheet, sheet_of
from tokmix_lens.data.text_files import TextPath

_USUAL_NAMES = {
    "text": ("text", "sentence", "prompt", "statement"),
    "label": ("label", "target", "category", "class"),
    "group": ("group",),
}
_USUAL_PAIRS = (("positive", "negative"), ("chosen", "rejected"))
_MISSING = ("na", "n/a", "#n/a", "nan", "null")
_GROUP = re.compile(r"groups?([ _.-]?ids?)?")
_GROUP_LIKE = re.compile(r"group|^pair([ _.-]?(id|idx|index|no|number))?$")
_NAME_ROLES = ("label", "group", "concept", "word", "concreteness")
"""Columns that name things. The others hold what the model reads, where each character counts."""
_INVISIBLE = re.compile("[\u200b\u2060\ufeff]")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PADDING_REMOVED = (
    "have space around a text and no quotes, so it is removed. To keep it, put those texts in quotes"
)
NamesByRole = Mapping[str, tuple[str, ...]]
"""For each role, such as the label, the names that its column may have."""


def read_labelled(
    path: Any,
    *,
    text: str | None = None,
    label: str | None = None,
    group: str | None = None,
    pairs: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read labelled texts into the columns `text`, `label` and, if there is one, `group`.

    Titles above a header and empty rows are passed over. A file's values stay strings, so "NA" is a text. A
    row that can't be read whole is an error, never dropped.

    Args:
        path: A CSV, TSV, JSONL, JSON, Parquet or Excel file; a folder with a folder of `.txt` files for each
            class; a DataFrame; a Hugging Face data set; or a list of records.
        text: The text column, unless it is called text, sentence, prompt or statement in some letter case.
            With `pairs`, a column to put before both texts.
        label: The label column, unless it is called label, target, category or class.
        group: The group column, unless it is called group, groups or group_id.
        pairs: Two columns of contrasting texts, unless they are positive and negative, or chosen and
            rejected. Their names become the labels, and each pair is a group.
        columns: Names for the columns of a table that has no header, such as `["text", "label"]`.
        sheet: Which sheet of a workbook, if several have a table.
        encoding: That of a text file.
    """
    given = {"text": text, "label": label, "group": group}
    for option, value in (*given.items(), ("sheet", sheet)):
        if not isinstance(value, str | None):
            raise TypeError(
                f"{option} must be a name, but is {value!r}. With no header, use {argument('columns')}."
            )
    bad_pairs = pairs is not None and (isinstance(pairs, str) or len({*map(name_key, pairs)}) != 2 or label)
    if bad_pairs or isinstance(columns, str):
        raise ValueError(
            f"{argument('columns')} takes a list of names, and {argument('pairs')} takes two, in place of "
            f"{argument('label')}."
        )
    names = {role: (name_key(name),) if name else _USUAL_NAMES[role] for role, name in given.items()}

    def is_labelled(header: list[str]) -> bool:
        return not pairs and all({*map(name_key, header)} & {*names[role]} for role in ("text", "label"))

    def pairs_in(header: list[str]) -> list[Sequence[str]]:
        wanted = [pairs] if pairs else _USUAL_PAIRS
        return [pair for pair in wanted if not label and {*map(name_key, pair)} <= {*map(name_key, header)}]

    source = TextPath(Path(path).expanduser(), encoding) if isinstance(path, str | os.PathLike) else path
    found = sheet_of(source, lambda cells: is_labelled(cells) or bool(pairs_in(cells)), sheet, columns)
    required = {role for role, name in given.items() if name}
    if not group:
        taken = {*names["text"], *names["label"], *map(name_key, pairs or ())}
        names["group"] = group_names(name for name in found.header if name_key(name) not in taken)
    if is_labelled(found.header):
        table = _selected(found, names, required)
        _check_labels(found, table, _column(found, "label", names["label"]))
        return table.assign(label=table["label"].map(_stripped)).reset_index(drop=True)
    if not pairs_in(found.header):
        wanted = " and ".join(f"a {role} column ({' or '.join(names[role])})" for role in ("text", "label"))
        remedy = (
            f"Name them with {argument('text')} and {argument('label')}, or two columns of contrasting texts "
            f"with {argument('pairs')}. If there is no header, name every column with {argument('columns')}."
        )
        raise _no_header(found, f"the columns {listing(pairs)}" if pairs else wanted, remedy)
    return _paired(found, pairs_in(found.header), names, required, named=bool(pairs))


def group_names(columns: Iterable[Any]) -> tuple[str, ...]:
    """The columns that give groups, in lower case. With none, one that may have been meant is pointed out."""
    keys = {name_key(name): name for name in columns}
    found = ("group",) if "group" in keys else tuple(filter(_GROUP.fullmatch, keys))
    if not found and (alike := [name for key, name in keys.items() if _GROUP_LIKE.search(key)]):
        warnings.warn(
            f"The column {listing(alike)} is not used. If rows that share its value must stay on one side "
            f"of a split, pass {argument('group', alike[0])}.",
            stacklevel=3,
        )
    return found


def read_columns(file: TextPath, columns: tuple[str, ...]) -> pd.DataFrame:
    """Read columns with fixed names, by `read_labelled`'s rules."""

    def is_header(cells: list[str]) -> bool:
        return {*columns} <= {*map(name_key, cells)}

    found = sheet_of(file, is_header)
    if not is_header(found.header):
        wanted = " and ".join(f"a {name} column" for name in columns)
        raise _no_header(found, wanted, "Rename them, or add a header.")
    return _selected(found, {name: (name,) for name in columns}, set(columns)).reset_index(drop=True)


def _stripped(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def _no_header(sheet: Sheet, wanted: str, remedy: str) -> ValueError:
    shown = listing((name[:30] for name in sheet.header if name), 20) or "none"
    return ValueError(
        f"{sheet.name} needs a header with {wanted}, but its columns look like: {shown}. {remedy}"
    )


def _warn(sheet: Sheet, doubtful: pd.Series, doubt: str) -> None:
    if doubtful.any():
        warnings.warn(f"{sheet.name}: {sheet.where(doubtful)} {doubt}.", stacklevel=4)


def _selected(sheet: Sheet, names: NamesByRole, required: set[str]) -> pd.DataFrame:
    """The column for each role, with every cell filled. Rows that are wholly empty are left out."""
    present = {*map(name_key, sheet.header)}
    roles = [role for role in names if role in required or present & {*names[role]}]
    numbers = {role: _column(sheet, role, names[role]) for role in roles}
    if len(set(numbers.values())) < len(numbers) and numbers.get("group") != numbers.get("text"):
        raise ValueError(
            f"{sheet.name}: one column is chosen twice. Its columns are {listing(sheet.header, 20)}."
        )
    kept = [not all(map(_is_blank, row)) for row in sheet.cells.to_numpy()]
    if not any(kept):
        raise ValueError(f"{sheet.name} has a header and no rows. Add a row for each text.")
    table = sheet.cells.iloc[kept, list(numbers.values())].set_axis(roles, axis=1)
    for role in roles:
        cells = table[role]
        _check_cells(sheet, role, cells)
        if role not in _NAME_ROLES:  # Losing a space changes a token, so it is reported.
            _warn(sheet, cells.map(lambda cell: isinstance(cell, Padded)), _PADDING_REMOVED)
            table[role] = cells.map(lambda cell: cell.strip() if isinstance(cell, Padded) else cell)
        else:  # Labels lose their spaces only once they have been checked.
            table[role] = cells.map(composed if role == "label" else lambda cell: composed(_stripped(cell)))
    titles = [name_key(sheet.header[number]) for number in numbers.values()]
    if (repeated := (table.map(name_key) == titles).all(axis=1)).any():
        raise ValueError(f"{sheet.name}: the header is repeated on {sheet.where(repeated)}. Delete those.")
    return pd.DataFrame(table.to_dict("list"), table.index)


def _column(sheet: Sheet, role: str, names: tuple[str, ...]) -> int:
    found = [i for i, name in enumerate(sheet.header) if name_key(name) in names]
    if len(found) != 1:
        alike = len({name_key(sheet.header[i]) for i in found}) == 1
        remedy = (
            f"Choose with {argument(role)}" if role in _USUAL_NAMES and not alike else "Rename the others"
        )
        raise ValueError(
            f"{sheet.name} has {len(found)} columns that could be the {role}, and one is wanted. Its columns "
            f"are {listing(sheet.header, 20)}. {remedy}."
        )
    return found[0]


def _check_cells(sheet: Sheet, role: str, cells: pd.Series) -> None:
    if (empty := cells.map(_is_blank)).any():
        raise ValueError(
            f"{sheet.name}: every row needs a {role}, but it is missing on {sheet.where(empty)}. Fill those "
            "in, or delete them."
        )
    any_type = role in ("label", "group")
    if (odd := ~cells.map(pd.api.types.is_scalar if any_type else lambda cell: isinstance(cell, str))).any():
        raise ValueError(
            f"{sheet.name}: a {role} must be one {'value' if any_type else 'string'}, but {sheet.where(odd)} "
            f"have such as {cells[odd].iloc[0]!r:.60}. Convert that column."
        )
    if (broken := cells.map(_has_half_character)).any():
        raise ValueError(
            f"{sheet.name}: {sheet.where(broken)} hold half a character, as a cut emoji leaves. Remove it."
        )


def _has_half_character(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.isascii() and bool(_HALF_CHARACTER.search(cell))


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


def _paired(
    sheet: Sheet, found: list[Sequence[str]], names: NamesByRole, required: set[str], named: bool
) -> pd.DataFrame:
    """Two rows for each pair. `named` says that the user chose the two columns."""
    first, second = map(name_key, found[0])
    leading = {*map(name_key, sheet.header)} & {*names["text"]} - {first, second}
    if len(found) > 1 or (leading and not named and "text" not in required):
        raise ValueError(
            f"{sheet.name} has the columns {listing(sheet.header, 20)}. Say with {argument('pairs')} which "
            f"two contrast, and with {argument('text')} which, if any, goes before both."
        )
    roles = {"first text": (first,), "second text": (second,), "group": names["group"]}
    table = _selected(sheet, roles | ({"text": names["text"]} if "text" in required else {}), required)
    both = table[["first text", "second text"]]
    if not named and both.apply(pd.to_numeric, errors="coerce").notna().all(axis=None):
        raise ValueError(
            f"{sheet.name}: the columns {listing(found[0])} hold numbers, not texts. Name the columns with "
            f"{argument('text')} and {argument('label')}."
        )
    lost = {row.line: sum(bool(cell.strip()) for cell in row.cells) > 1 for row in sheet.above}
    _warn(sheet, pd.Series(lost), "are above the header, and are not read")
    width = len(sheet.header)

    def holds_rows(text: str) -> bool:
        return sum(len(cells) == width for cells in _inner_rows(sheet, text)) >= max(1, text.count("\n"))

    _warn(sheet, both.map(holds_rows).any(axis=1), "seem to hold further rows. Check the quotes")
    table, sides = table.reset_index(drop=True), []
    for name, role in zip(found[0], both, strict=True):
        texts = table[role]
        if "text" in table:
            spaced = table["text"].str.contains(r"\s\Z") | texts.str.contains(r"^\s")
            texts = table["text"].where(spaced, table["text"] + " ") + texts
        sides.append(pd.DataFrame({"text": texts, "label": name, "group": table.get("group", table.index)}))
    return pd.concat(sides).sort_index(kind="stable").reset_index(drop=True)


def _inner_rows(sheet: Sheet, text: str) -> list[list[str]]:
    """The lines of a delimited file's text that have fields of their own."""
    lines = text.split("\n") if sheet.delimited and "\n" in text else []
    return [cells for line in lines if len(cells := re.split("[,;\t|]", line)) > 1]


def _check_labels(sheet: Sheet, table: pd.DataFrame, column: int) -> None:
    """Refuse labels that can't be meant, and point out doubtful ones. `column` is their number in `sheet`."""
    types = {str if isinstance(label, str) else type(label) for label in table["label"]}
    written = table["label"].map(repr if len(types) > 1 else str)
    labels = written.map(_stripped)
    meaning = table["label"].map(lambda label: _INVISIBLE.sub("", " ".join(str(label).split())).casefold())
    meaning = meaning.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    if (respelt := labels.groupby(meaning).transform("nunique") > 1).any():
        spellings = labels[meaning == meaning[respelt].iloc[0]].value_counts().index
        raise ValueError(
            f"{sheet.name}: the labels {listing(spellings)} differ only in letter case, spaces, type or "
            f"decimals (see {sheet.where(labels == spellings[-1])}). Spell each class one way."
        )
    known = set(labels.unique())
    above = {row.line: composed(row.cells[column].strip()) for row in sheet.above if column < len(row.cells)}
    if (lost := pd.Series(above).isin(known)).any():
        raise ValueError(
            f"{sheet.name}: {sheet.where(lost)} are above the header, yet have a label. Move the header to "
            "the top."
        )

    def holds_rows(text: str) -> bool:
        return any({*map(str.strip, cells)} & known for cells in _inner_rows(sheet, text))

    missing = meaning.isin(_MISSING)
    _warn(sheet, missing, "have a label such as NA, read as a class. If it means none, delete them")
    counts = labels.map(labels.value_counts())
    _warn(
        sheet, (counts == 1) & (counts.median() >= 5), "each have a label of their own. Delete any stray row"
    )
    swallowed = table["text"].map(holds_rows)
    _warn(sheet, swallowed, "have a quoted text that seems to hold further rows. Check the quotes")
    spaced = (written != labels) & (written.groupby(labels).transform("nunique") > 1)
    _warn(sheet, spaced, "have spaces around their label, and join the class without them")
    relabelled = labels.groupby(table["text"]).transform("nunique") > 1
    _warn(sheet, relabelled, "repeat a text with another label. They are kept")
