"""Split a CSV or TSV file into rows, losing none."""

import csv
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

SEPARATORS = ",;\t|"
HEADER_WITHIN = 20


class Record(NamedTuple):
    """A row that is not empty, and the line on which it starts."""

    line: int
    cells: list[str]


class Padded(str):
    """A field with space around it and no quotes, so that the space may be mere layout."""


def read_text(path: Path, encoding: str) -> str:
    """A file's content, or an error that names `encoding=`."""
    try:
        content = path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise wrong_encoding(path, encoding) from error
    if "\0" in content:
        raise wrong_encoding(path, encoding, "it holds NUL characters")
    return content.removeprefix("\ufeff")


def wrong_encoding(path: Path, encoding: str, sign: str = "") -> ValueError:
    """The error for a file that is not in this encoding. UTF-16 may pass for UTF-8, but for its NULs."""
    return ValueError(
        f"{path} can't be read as {encoding.removesuffix('-sig')} text{sign and f': {sign}'}. Save it in "
        "UTF-8, or name its encoding, such as encoding='cp1252', encoding='utf-16' or encoding='utf-16-le'."
    )


def read_delimited(
    path: Path, encoding: str, starts: Callable[[list[str]], bool]
) -> tuple[list[Record], list[Record]]:
    """The rows from the first that `starts` accepts under some separator, and those above it.

    If there is none, only the row that looks most like a header is returned, for a message.
    """
    content = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines, widest = io.StringIO(content).readlines(), Record(1, [])
    filled = ((i, line) for i, line in enumerate(lines) if line.strip(SEPARATORS + " \n"))
    for place, (start, _) in enumerate(itertools.islice(filled, HEADER_WITHIN)):
        for separator in SEPARATORS:
            cells = [
                cell.strip()
                for cell in next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True))
            ]
            if starts(cells):
                above = (next(csv.reader([line], delimiter=separator)) for line in lines[:start])
                return _read_records(path, lines, separator, start), list(
                    itertools.starmap(Record, enumerate(above, 1))
                )
            if sum(map(bool, cells)) > len(widest.cells) and (len(widest.cells) < 2 or place == 0):
                widest = Record(start + 1, [cell for cell in cells if cell])
    return [widest], []


def read_headless(path: Path, encoding: str, width: int) -> list[Record]:
    """Every row of a file without a header, under the one separator that gives each `width` fields."""
    content = read_text(path, encoding)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    lines, fitting, problems = io.StringIO(content).readlines() or [""], [], []
    for separator in SEPARATORS:
        try:
            records = _read_records(path, lines, separator, 0, quoted_header=False)
        except ValueError:
            continue
        if odd := [record for record in records if len(record.cells) != width]:
            problems.append((len(odd), odd[0].line, len(odd[0].cells)))
        else:
            fitting.append(records)
    if len(fitting) == 1:
        return fitting[0]
    cause = (
        "line {1} has {2}".format(*min(problems))
        if problems and not fitting
        else "its separator is not clear"
    )
    raise ValueError(
        f"{path}: columns= names {width} fields for each row, but {cause}. Check its quotes, or add a header."
    )


def _marking_padding(cells: list[str], written: str, quoted: bool) -> Iterator[str]:
    """The csv module does not tell which fields had quotes, so follow them through the row as written."""
    start = 0
    for cell in cells:
        first = start
        while written.startswith(" ", first):
            first += 1
        if quoted and written.startswith('"', first):
            end = first + len(cell) + cell.count('"') + 2
            yield cell
        else:
            end = first + len(cell)
            yield Padded(written[start:end]) if first > start or cell != cell.strip() else cell
        start = end + 1


def _read_records(
    path: Path, lines: list[str], separator: str, start: int, quoted_header: bool = True
) -> list[Record]:
    def parse(quoted: bool) -> Iterator[Record]:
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
                if "".join(cells).strip():
                    written = "".join(lines[line - 1 : start + reader.line_num])
                    yield Record(line, list(_marking_padding(cells, written, quoted)))
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {line}: a quote opens a field and is not closed right before a separator. "
                'Wrap the field in quotes, and write each quote within it as "".'
            ) from error

    if separator != "\t" or (quoted_header and '"' in lines[start]):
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
