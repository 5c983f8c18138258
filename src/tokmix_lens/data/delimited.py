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


def read_text(path: Path, encoding: str) -> str:
    """A file's content, or an error that names `encoding=`."""
    try:
        return path.read_text(encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} can't be read as {encoding.removesuffix('-sig')} text. Save it in UTF-8, or name "
            "its encoding, such as encoding='cp1252' or encoding='utf-16'."
        ) from error


def read_delimited(
    path: Path, encoding: str, starts: Callable[[list[str]], bool]
) -> tuple[list[Record], list[Record]]:
    """The rows from the first that `starts` accepts under some separator, and those above it.

    If there is none, only the row that looks most like a header is returned, for a message.
    """
    content = read_text(path, encoding)
    if "\0" in content:
        raise ValueError(
            f"{path} holds NUL bytes, so it is not {encoding.removesuffix('-sig')} text. If it is UTF-16, "
            "pass encoding='utf-16'."
        )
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
                    yield Record(line, cells)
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
