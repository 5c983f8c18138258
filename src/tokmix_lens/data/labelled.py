"""Read labelled texts, from whatever holds them."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.core.messages import listing
from tokmix_lens.data.delimited import Padded
from tokmix_lens.data.labels import composed
from tokmix_lens.data.tables import Sheet, sheet_of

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
Names = Mapping[str, tuple[str, ...]]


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
                f"{option} must be a name, but is {value!r}. If there is no header, use columns=."
            )
    if isinstance(columns, str) or (
        pairs is not None and (isinstance(pairs, str) or len({*map(_key, pairs)}) != 2 or label)
    ):
        raise ValueError("columns= takes a list of names, and pairs= takes two, in place of label=.")
    names = {role: (_key(name),) if name else _USUAL_NAMES[role] for role, name in given.items()}
    tried = [tuple(map(_key, pairs))] if pairs else [] if label else list(_USUAL_PAIRS)

    def is_labelled(header: list[str]) -> bool:
        return not pairs and all({*map(_key, header)} & {*names[role]} for role in ("text", "label"))

    def pairs_in(header: list[str]) -> list[tuple[str, ...]]:
        return [pair for pair in tried if {*pair} <= {*map(_key, header)}]

    found = sheet_of(
        path, lambda cells: is_labelled(cells) or bool(pairs_in(cells)), encoding, sheet, columns
    )
    required = {role for role, name in given.items() if name}
    if not group:
        taken = {*names["text"], *names["label"], *map(_key, pairs or ())}
        names["group"] = group_names(name for name in found.header if _key(name) not in taken)
    if is_labelled(found.header):
        table = _selected(found, names, required)
        _check_labels(found, table, next(key for key in map(_key, found.header) if key in names["label"]))
        return table.assign(label=table["label"].map(_stripped))
    if not pairs_in(found.header):
        wanted = " and ".join(f"a {role} column ({' or '.join(names[role])})" for role in ("text", "label"))
        remedy = (
            "Name them with text= and label=, or two columns of contrasting texts with pairs=. "
            "If there is no header, name every column with columns=."
        )
        raise _no_header(found, f"the columns {listing(pairs)}" if pairs else wanted, remedy)
    return _paired(found, pairs_in(found.header), names, required, pairs)


def group_names(columns: Iterable[Any]) -> tuple[str, ...]:
    """The columns that give groups, in lower case. With none, one that may have been meant is pointed out."""
    keys = {_key(name): name for name in columns}
    found = ("group",) if "group" in keys else tuple(filter(_GROUP.fullmatch, keys))
    if not found and (alike := [name for key, name in keys.items() if _GROUP_LIKE.search(key)]):
        warnings.warn(
            f"The column {listing(alike)} is not used. If rows that share its value must stay on one side "
            f"of a split, pass group={alike[0]!r}.",
            stacklevel=3,
        )
    return found


def read_columns(path: Path, columns: tuple[str, ...], encoding: str) -> pd.DataFrame:
    """Read columns with fixed names, by `read_labelled`'s rules."""

    def is_header(cells: list[str]) -> bool:
        return {*columns} <= {*map(_key, cells)}

    if not is_header((found := sheet_of(path, is_header, encoding, None, None)).header):
        raise _no_header(
            found, " and ".join(f"a {name} column" for name in columns), "Rename them, or add a header."
        )
    return _selected(found, {name: (name,) for name in columns}, set(columns))


def _key(name: Any) -> str:
    return composed(str(name)).strip().lstrip("\ufeff").casefold()


def _stripped(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else cell


def _no_header(sheet: Sheet, wanted: str, remedy: str) -> ValueError:
    shown = listing((name[:30] for name in sheet.header if name), 20) or "none"
    return ValueError(
        f"{sheet.name} needs a header with {wanted}, but its columns look like: {shown}. {remedy}"
    )


def _where(sheet: Sheet, chosen: pd.Series) -> str:
    return f"{sheet.unit}s {listing(sheet.places[i] for i in chosen.index[chosen])}"


def _selected(sheet: Sheet, names: Names, required: set[str]) -> pd.DataFrame:
    """The column for each role, with every cell filled. Rows that are wholly empty are left out."""
    places = {
        role: place
        for role in names
        if (place := _column(sheet, role, names[role], role in required)) is not None
    }
    if len(set(places.values())) < len(places) and places.get("group") != places.get("text"):
        raise ValueError(
            f"{sheet.name}: one column is chosen twice. Its columns are {listing(sheet.header, 20)}."
        )
    kept = [i for i, row in enumerate(sheet.rows) if not all(map(_is_blank, row))]
    if not kept:
        raise ValueError(f"{sheet.name} has a header and no rows. Add a row for each text.")
    sheet.places[:] = [sheet.places[i] for i in kept]
    table = pd.DataFrame(
        {role: [sheet.rows[i][place] for i in kept] for role, place in places.items()}, dtype=object
    )
    for role in table:
        if (empty := table[role].map(_is_blank)).any():
            raise ValueError(
                f"{sheet.name}: every row needs a {role}, but it is missing on {_where(sheet, empty)}. Fill "
                "those in, or delete them."
            )
        single = pd.api.types.is_scalar if role in ("label", "group") else lambda cell: isinstance(cell, str)
        if (odd := ~table[role].map(single)).any():
            raise ValueError(
                f"{sheet.name}: a {role} must be one {'value' if role in ('label', 'group') else 'string'}, "
                f"but {_where(sheet, odd)} have such as {table[role][odd].iloc[0]!r:.60}. Convert that "
                "column."
            )
        if (broken := table[role].map(lambda cell: bool(_HALF_CHARACTER.search(str(cell))))).any():
            raise ValueError(
                f"{sheet.name}: {_where(sheet, broken)} hold half a character, as a cut emoji leaves. Remove "
                "it."
            )
        if role not in _NAME_ROLES:
            table[role] = _without_padding(sheet, table[role])
        else:  # Labels lose their spaces only once they have been checked.
            table[role] = table[role].map(composed if role == "label" else lambda c: composed(_stripped(c)))
    titles = [_key(sheet.header[place]) for place in places.values()]
    if (repeated := (table.map(_key) == titles).all(axis=1)).any():
        raise ValueError(f"{sheet.name}: the header is repeated on {_where(sheet, repeated)}. Delete those.")
    return pd.DataFrame(table.to_dict("list"))


def _without_padding(sheet: Sheet, texts: pd.Series) -> pd.Series:
    """Space around an unquoted field is taken as layout. It would change a token, so its loss is reported."""
    padded = texts.map(lambda cell: isinstance(cell, Padded))
    if padded.any():
        warnings.warn(
            f"{sheet.name}: {_where(sheet, padded)} have space around a text and no quotes, so it is "
            "removed. To keep it, put those texts in quotes.",
            stacklevel=4,
        )
    return texts.map(lambda cell: cell.strip() if isinstance(cell, Padded) else cell)


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and bool(pd.isna(cell))


def _column(sheet: Sheet, role: str, names: tuple[str, ...], required: bool) -> int | None:
    found = [i for i, name in enumerate(sheet.header) if _key(name) in names]
    if len(found) > 1 or (required and not found):
        alike = len({_key(sheet.header[i]) for i in found}) == 1
        raise ValueError(
            f"{sheet.name} has {len(found)} columns that could be the {role}, and one is wanted. Its columns "
            f"are {listing(sheet.header, 20)}. "
            + (f"Choose with {role}=." if role in _USUAL_NAMES and not alike else "Rename the others.")
        )
    return found[0] if found else None


def _paired(
    sheet: Sheet, found: list[tuple[str, ...]], names: Names, required: set[str], named: Sequence[str] | None
) -> pd.DataFrame:
    pair = found[0]
    leading = [name for name in sheet.header if _key(name) in names["text"] and _key(name) not in pair]
    if len(found) > 1 or (leading and not named and "text" not in required):
        raise ValueError(
            f"{sheet.name} has the columns {listing(sheet.header, 20)}. Say with pairs= which two contrast, "
            "and with text= which, if any, goes before both."
        )
    roles = {"first text": pair[:1], "second text": pair[1:], "group": names["group"]}
    table = _selected(sheet, roles | ({"text": names["text"]} if "text" in required else {}), required)
    sides, both = [], table[["first text", "second text"]]
    if not named and both.apply(pd.to_numeric, errors="coerce").notna().all(axis=None):
        raise ValueError(
            f"{sheet.name}: the columns {listing(pair)} hold numbers, not texts. Name the columns with text= "
            "and label=."
        )
    if lost := [row.line for row in sheet.above if sum(bool(cell.strip()) for cell in row.cells) > 1]:
        warnings.warn(
            f"{sheet.name}: {sheet.unit}s {listing(lost)} are above the header, and are not read.",
            stacklevel=3,
        )
    rowlike = both.map(
        lambda text: (
            [len(cells) for cells in _inner_rows(sheet, text)].count(len(sheet.header))
            >= max(1, text.count("\n"))
        )
    )
    if (swallowed := rowlike.any(axis=1)).any():
        warnings.warn(
            f"{sheet.name}: {_where(sheet, swallowed)} seem to hold further rows. Check the quotes.",
            stacklevel=3,
        )
    for name, role in zip(named or pair, roles, strict=False):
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


def _check_labels(sheet: Sheet, table: pd.DataFrame, column: str) -> None:
    types = {str if isinstance(label, str) else type(label) for label in table["label"]}
    written = table["label"].map(repr if len(types) > 1 else str)
    labels, spelt = written.map(_stripped), table["label"].map(lambda label: " ".join(str(label).split()))
    meaning = spelt.map(lambda label: _INVISIBLE.sub("", label).casefold()).str.replace(
        r"^(-?\d+)[.,]0+$", r"\1", regex=True
    )
    if (respelt := labels.groupby(meaning).transform("nunique") > 1).any():
        spellings = labels[meaning == meaning[respelt].iloc[0]].value_counts().index
        raise ValueError(
            f"{sheet.name}: the labels {listing(spellings)} differ only in letter case, spaces, type or "
            f"decimals (see {_where(sheet, labels == spellings[-1])}). Spell each class one way."
        )

    counts, known, place = (
        labels.map(labels.value_counts()),
        set(labels),
        [*map(_key, sheet.header)].index(column),
    )
    if lost := [
        row.line for row in sheet.above if composed("".join(row.cells[place : place + 1]).strip()) in known
    ]:
        raise ValueError(
            f"{sheet.name}: {sheet.unit}s {listing(lost)} are above the header, yet have a label. Move the "
            "header to the top."
        )
    swallowed = table["text"].map(
        lambda text: any({*map(str.strip, cells)} & known for cells in _inner_rows(sheet, text))
    )
    for doubtful, doubt in (
        (meaning.isin(_MISSING), "have a label such as NA, read as a class. If it means none, delete them"),
        ((counts == 1) & (counts.median() >= 5), "each have a label of their own. Delete any stray row"),
        (swallowed, "have a quoted text that seems to hold further rows. Check the quotes"),
        (
            (written != labels) & (written.groupby(labels).transform("nunique") > 1),
            "have spaces around their label, and join the class without them",
        ),
        (
            labels.groupby(table["text"]).transform("nunique") > 1,
            "repeat a text with another label. They are kept",
        ),
    ):
        if doubtful.any():
            warnings.warn(f"{sheet.name}: {_where(sheet, doubtful)} {doubt}.", stacklevel=3)
