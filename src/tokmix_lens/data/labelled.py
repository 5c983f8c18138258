"""Read labelled texts from a CSV or TSV file."""

import csv
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tokmix_lens.core.checks import listing

_USUAL_NAMES = {
    "text": ("text", "sentence", "prompt", "statement"),
    "label": ("label", "target", "category", "class"),
    "group": ("group",),
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_MISSING = ("na", "n/a", "#n/a", "nan", "null")


class _Record(NamedTuple):
    line: int
    cells: list[str]


def read_labelled(
    path: str | os.PathLike[str],
    *,
    text: str | None = None,
    label: str | None = None,
    group: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read a delimited file into the columns `text`, `label` and, if it has one, `group`.

    The separator may be a comma, semicolon, tab or bar. Titles above the header and empty rows are passed
    over. Every value stays a string, so "NA" is a text; only the space around it is removed. A row that
    can't be read whole is an error, never dropped.

    Args:
        path: The file.
        text: The text column, unless it is called text, sentence, prompt or statement in some letter case.
        label: The label column, unless it is called label, target, category or class.
        group: The group column, unless it is called group.
        encoding: The file's encoding.
    """
    given = {"text": text, "label": label, "group": group}
    names = {role: (name.strip().casefold(),) if name else _USUAL_NAMES[role] for role, name in given.items()}
    return _read_table(Path(path).expanduser(), names, given, encoding, _check_labels)


def read_columns(path: Path, columns: tuple[str, ...], encoding: str) -> pd.DataFrame:
    """Read columns with fixed names from a delimited file, by `read_labelled`'s rules."""
    return _read_table(
        path, {name: (name,) for name in columns}, {name: name for name in columns}, encoding, None
    )


def read_text(path: Path, encoding: str) -> str:
    """A file's content, or an error that names `encoding=`."""
    try:
        return path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} can't be read as {encoding.removesuffix('-sig')} text. Save it in UTF-8, or name "
            "its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from error


def _read_table(
    path: Path,
    names: dict[str, tuple[str, ...]],
    given: Mapping[str, str | None],
    encoding: str,
    check: Callable[..., None] | None,
) -> pd.DataFrame:
    content = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines = io.StringIO(content).readlines()
    separator, start = _find_header(path, lines, names)
    header, *records = _read_records(path, lines, separator, start)
    columns = {
        role: _column(path, header.cells, role, names[role], given[role] is not None) for role in names
    }
    if not records:
        raise ValueError(f"{path} has a header and no rows. Add a row for each text.")

    width = max(i for i, name in enumerate(header.cells) if name) + 1
    for line, cells in records:
        if any(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: found {len(cells)} fields, and the header has {width}. Put quotes "
                f"around a text that holds {separator!r}."
            )
    table = pd.DataFrame(
        {role: [(r.cells + [""] * width)[i] for r in records] for role, i in columns.items() if i is not None}
    )
    numbers = [record.line for record in records]
    _check_filled(path, table, header, columns, numbers)
    if check is not None:
        check(path, table, numbers, separator)
    return table


def _find_header(path: Path, lines: list[str], names: dict[str, tuple[str, ...]]) -> tuple[str, int]:
    """The separator, and the first line that names every column but the optional group."""
    needed = [role for role in names if role != "group"]
    widest: list[str] = []
    filled = ((i, line) for i, line in enumerate(lines) if line.strip(_SEPARATORS + " \n"))
    for place, (start, line) in enumerate(islice(filled, _HEADER_WITHIN)):
        for separator in _SEPARATORS:
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            ]
            if all(any(cell.casefold() in names[role] for cell in cells) for role in needed):
                return separator, start
            if sum(map(bool, cells)) > len(widest) and (len(widest) < 2 or place == 0):
                widest = [cell[:30] for cell in cells if cell]
    wanted = " and ".join(f"a {role} column ({' or '.join(names[role])})" for role in needed)
    remedy = "Name them with text= and label=" if "text" in names else "Rename them"
    raise ValueError(
        f"{path} needs a header with {wanted}, but its columns look like: {listing(widest, 20) or 'none'}. "
        f"{remedy}, or add a header."
    )


def _read_records(path: Path, lines: list[str], separator: str, start: int) -> list[_Record]:
    def parse(quoted: bool) -> Iterator[_Record]:
        reader = csv.reader(
            lines[start:],
            delimiter=separator,
            quotechar='"' if quoted else None,
            skipinitialspace=True,
            strict=True,
        )
        line = start + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield _Record(line, [cell.strip() for cell in cells])
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: a quote opens a field and is not closed right before a separator. "
                'Wrap the field in quotes, and write each quote within it as "".'
            ) from error

    if separator != "\t" or '"' in lines[start]:
        return list(parse(quoted=True))
    # Tab-separated files are often written with no quoting at all, so a quote may be just a character.
    plain = list(parse(quoted=False))
    plain_is_whole = len({len(record.cells) for record in plain}) == 1
    try:
        quoted = list(parse(quoted=True))
    except ValueError:
        if plain_is_whole:
            return plain
        raise
    if plain_is_whole and len(plain) != len(quoted):
        line = min({record.line for record in plain} - {record.line for record in quoted})
        raise ValueError(
            f"{path}, line {line}: this is either a row or the rest of a quoted text from the line above. "
            "Save the file as CSV, or remove the stray quote."
        )
    return quoted


def _column(path: Path, header: list[str], role: str, names: tuple[str, ...], required: bool) -> int | None:
    found = [i for i, name in enumerate(header) if name.casefold() in names]
    if len(found) > 1 or (required and not found):
        raise ValueError(
            f"{path} has {len(found)} columns that could be the {role}, and one is wanted. Its columns are "
            f"{listing(header, 20)}. "
            + (f"Choose with {role}=." if role in _USUAL_NAMES else "Rename the others.")
        )
    return found[0] if found else None


def _lines_of(lines: list[int], chosen: pd.Series) -> str:
    return listing(line for line, hit in zip(lines, chosen, strict=True) if hit)


def _check_filled(
    path: Path, table: pd.DataFrame, header: _Record, columns: dict[str, int | None], lines: list[int]
) -> None:
    for role in table:
        if (empty := table[role] == "").any():
            raise ValueError(
                f"{path}: every row needs a {role}, but it is missing on lines {_lines_of(lines, empty)}. "
                "Fill those in, or delete them."
            )
    titles = [header.cells[i].casefold() for i in columns.values() if i is not None]
    if (repeated := (table.map(lambda cell: cell.lstrip("\ufeff").casefold()) == titles).all(axis=1)).any():
        raise ValueError(
            f"{path}: the header is repeated on lines {_lines_of(lines, repeated)}. Delete those lines."
        )


def _check_labels(path: Path, table: pd.DataFrame, lines: list[int], separator: str) -> None:
    labels = table["label"]
    meaning = labels.str.casefold().str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    if (respelt := labels.groupby(meaning).transform("nunique") > 1).any():
        spellings = labels[meaning == meaning[respelt].iloc[0]].value_counts().index
        raise ValueError(
            f"{path}: the labels {listing(spellings)} differ only in letter case or decimals (see lines "
            f"{_lines_of(lines, labels == spellings[-1])}). Spell each class one way."
        )

    counts = labels.map(labels.value_counts())
    known = set(labels)
    swallowed = table["text"].map(
        lambda text: any(line.rpartition(separator)[2] in known for line in text.split("\n")[:-1])
    )
    for doubtful, doubt in (
        (meaning.isin(_MISSING), "have a label such as NA, read as a class. If it means none, delete them"),
        ((counts == 1) & (counts.median() >= 5), "each have a label of their own. Delete any stray row"),
        (swallowed, "have a quoted text that seems to hold further rows. Check the quotes"),
    ):
        if doubtful.any():
            warnings.warn(f"{path}: lines {_lines_of(lines, doubtful)} {doubt}.", stacklevel=4)
