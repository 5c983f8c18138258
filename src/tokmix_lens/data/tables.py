"""Any table that a user has, as a header and numbered rows."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from tokmix_lens.core.messages import listing
from tokmix_lens.data.corpus import JSON_SUFFIXES, TEXT_SUFFIXES
from tokmix_lens.data.delimited import HEADER_WITHIN, Record, read_delimited, read_headless, read_text

IsHeader = Callable[[list[str]], bool]
_EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NOT_DATA = ("thumbs.db", "desktop.ini", "__macosx")


class Sheet(NamedTuple):
    """Cells as the source has them; a missing one is None."""

    name: str
    header: list[str]
    rows: list[list[Any]]
    places: list[Any]
    """For each row, the line, number or file by which a message names it, and `unit` says which."""
    unit: str
    delimited: bool = False
    """Whether it is from a CSV or TSV file, where a stray quote can swallow rows."""
    above: Sequence[Record] = ()
    """What was passed over as titles."""


def sheet_of(
    source: Any, is_header: IsHeader, encoding: str, sheet: str | None, columns: Sequence[str] | None
) -> Sheet:
    """Read a file, a folder, a DataFrame, a data set or a list.

    `columns` names those of a table with no header.
    """
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    if sheet is not None and suffix not in _EXCEL:
        raise ValueError("sheet= is for a workbook, and this is not one. Drop it.")
    if path is not None and path.stat() and suffix in (".gz", ".zip", ".bz2", ".xz", ".zst"):
        raise ValueError(f"{path} is compressed. Unpack it first.")
    if path is None:
        found = _from_object(source)
    elif path.is_dir():
        found = _from_folder(path, encoding)
    elif suffix in JSON_SUFFIXES:
        found = _from_json(path, encoding)
    elif suffix in (".parquet", ".pq"):
        found = _from_parquet(path)
    elif suffix in _EXCEL:
        return _from_workbook(path, is_header, sheet, columns)
    elif columns is None:
        records, above = read_delimited(path, encoding, is_header)
        return _from_records(str(path), records, "line")._replace(above=above)
    else:
        return _from_records(
            str(path), [Record(0, list(columns)), *read_headless(path, encoding, len(columns))], "line"
        )
    if columns is not None and (len(columns) != len(found.header) or not all(map(str.isdigit, found.header))):
        raise ValueError(
            f"columns= is for a table with no header, but {found.name} has {listing(found.header)}. Drop it."
        )
    return found if columns is None else found._replace(header=list(columns))


def _from_records(name: str, records: list[Record], unit: str) -> Sheet:
    header, rows = [cell.strip() for cell in records[0].cells], records[1:]
    width = max((i + 1 for i, cell in enumerate(header) if cell), default=0)
    for line, cells in rows:
        beyond = any(cell.strip() for cell in cells[width:])
        if beyond and (unit == "line" or not records[0].line):
            remedy = (
                "Put quotes around a text that holds the separator."
                if unit == "line"
                else "Name every column."
            )
            raise ValueError(
                f"{name}, {unit} {line}: found {len(cells)} fields, and the header has {width}. {remedy}"
            )
        if beyond and not any(cell.strip() for cell in cells[:width]):
            warnings.warn(
                f"{name}, row {line}: its cells lie beside the table, and are not read.", stacklevel=5
            )
    return Sheet(
        name,
        header[:width],
        [(r.cells + [""] * width)[:width] for r in rows],
        [r.line for r in rows],
        unit,
        unit == "line",
    )


def _from_workbook(
    path: Path, is_header: IsHeader, wanted: str | None, columns: Sequence[str] | None
) -> Sheet:
    import python_calamine

    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            grids = {
                name: book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in book.sheet_names
            }
    except python_calamine.CalamineError as error:
        raise ValueError(
            f"{path} can't be read as a workbook ({error}). Save it again, or as CSV."
        ) from error
    if wanted is not None and wanted not in grids:
        raise ValueError(f"{path} has no sheet {wanted!r}. Set sheet= to one of {listing(grids, 20)}.")
    tables, first = {}, []  # type: ignore[var-annotated]
    for name in grids if wanted is None else [wanted]:
        rows = [Record(i, [spelt(cell) or "" for cell in cells]) for i, cells in enumerate(grids[name], 1)]
        rows = [row for row in rows if any(map(str.strip, row.cells))]
        first = first or sorted(rows[:HEADER_WITHIN], key=lambda row: -sum(map(bool, row.cells)))[:1]
        starts = [
            i for i, row in enumerate(rows[:HEADER_WITHIN]) if is_header([c.strip() for c in row.cells])
        ]
        if rows and (starts or columns is not None):
            top = starts[0] if columns is None else 0
            tables[name] = [*([] if columns is None else [Record(0, list(columns))]), *rows[top:]], rows[:top]
    if len(tables) > 1:
        raise ValueError(
            f"{path} has a table in each of the sheets {listing(tables, 20)}. Choose one with sheet=."
        )
    records, above = next(iter(tables.values()), (first or [Record(1, [])], []))
    return _from_records(str(path), records, "row")._replace(above=above)


def _from_parquet(path: Path) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(
            f"{path} can't be read as Parquet. Check that it is whole, and of that format."
        ) from error
    if b"huggingface" in (table.schema.metadata or {}):  # It may hold the names of its classes.
        import datasets

        return _spelt(_from_object(datasets.Dataset(table))._replace(name=str(path)))
    return _spelt(_from_columns(str(path), table.to_pydict()))


def _from_json(path: Path, encoding: str) -> Sheet:
    """One value, or several one after the other. Numbers keep their spelling."""
    content, decoder = (
        read_text(path, encoding),
        json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None),
    )
    values, lines, line, end = [], [], 1, 0
    while (start := json.decoder.WHITESPACE.match(content, end).end()) < len(content):  # type: ignore[attr-defined]
        line += content.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}: this is not JSON ({error.msg}). Mend or remove that line."
            ) from error
        values.append(value)
        lines.append(line)
        line += content.count("\n", start, end)
    whole = values[0] if len(values) == 1 else None
    if isinstance(whole, dict):
        lists = [
            value
            for value in whole.values()
            if isinstance(value, list) and value and isinstance(value[0], dict)
        ]
        if {"columns", "data"} <= whole.keys() and not lists:
            whole = [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
        elif all(key.isdigit() and isinstance(value, dict) for key, value in whole.items()):
            whole = list(whole.values())
        elif len(lists) > 1:
            raise ValueError(
                f"{path} holds several tables, under {listing(whole)}. Load it, and pass one of them."
            )
        elif lists:
            whole = lists[0]
        elif all(isinstance(value, list | dict) for value in whole.values()):
            return _spelt(_from_columns(str(path), whole))
    if isinstance(whole, list):
        return _spelt(_from_items(str(path), whole, list(range(1, len(whole) + 1)), "record"))
    return _spelt(_from_items(str(path), values, lines, "line"))


def _from_folder(path: Path, encoding: str) -> Sheet:
    def entries(folder: Path) -> list[Path]:
        return sorted(
            e for e in folder.iterdir() if not e.name.startswith(".") and e.name.casefold() not in _NOT_DATA
        )

    classes = [entry for entry in entries(path) if entry.is_dir()]
    files = [file for folder in classes for file in entries(folder)]
    if odd := [
        str(f.relative_to(path)) for f in files if f.is_dir() or f.suffix.lower() not in ("", *TEXT_SUFFIXES)
    ]:
        raise ValueError(
            f"{path} must hold a folder for each class, with a .txt file for each text, but also holds "
            f"{listing(odd, 4)}. Move those away, or pass the folder that holds the classes."
        )
    if len(classes) < 2 or (empty := [folder.name for folder in classes if not entries(folder)]):
        found = f"has {len(classes)}" if len(classes) < 2 else f"{listing(empty)} is empty"
        raise ValueError(f"{path} must hold a folder of texts for each of two or more classes, but {found}.")
    if beside := [entry.name for entry in entries(path) if not entry.is_dir()]:
        warnings.warn(
            f"{path}: {listing(beside, 4)} are in no class's folder, and are not read.", stacklevel=4
        )
    rows = [[read_text(file, encoding).strip("\n"), file.parent.name] for file in files]
    return Sheet(str(path), ["text", "label"], rows, [str(file.relative_to(path)) for file in files], "file")


def _from_object(source: Any) -> Sheet:
    if isinstance(source, pd.DataFrame):
        rows = source.astype(object).where(source.notna(), None).to_numpy().tolist()
        return Sheet("The DataFrame", list(map(str, source.columns)), rows, source.index.tolist(), "row")
    if isinstance(source, Mapping):
        if any(hasattr(part, "features") for part in source.values()):
            raise ValueError(
                f"This data set has the splits {listing(source)}. Pass one of them, as in data['train']."
            )
        return _from_columns("The dict", source)
    if not hasattr(source, "__iter__") or isinstance(source, bytes):
        raise TypeError(
            f"Wanted a file, a folder, a DataFrame, a data set or a list, but got a {type(source).__name__}."
        )
    items = list(source.with_format(None) if hasattr(source, "with_format") else source)
    sheet = _from_items(
        "The data set" if hasattr(source, "features") else "The list", items, list(range(len(items))), "row"
    )
    for column, feature in (getattr(source, "features", None) or {}).items():
        if hasattr(feature, "int2str") and items:  # A ClassLabel, whose -1 means that there is none.
            place = sheet.header.index(column.strip())
            for row in sheet.rows:
                row[place] = None if row[place] is None or row[place] < 0 else feature.int2str(row[place])
    return sheet


def _from_columns(name: str, columns: Mapping[Any, Any]) -> Sheet:
    if columns and all(isinstance(column, Mapping) for column in columns.values()):
        keys = list(dict.fromkeys(key for column in columns.values() for key in column))
        columns = {title: [column.get(key) for key in keys] for title, column in columns.items()}
    sizes = {
        title: len(c) if hasattr(c, "__len__") and not isinstance(c, str) else None
        for title, c in columns.items()
    }
    if len(set(sizes.values())) > 1 or None in sizes.values():
        raise ValueError(
            f"{name} must have columns of one length, but their lengths are {dict(islice(sizes.items(), 8))}."
        )
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return Sheet(name, [str(title).strip() for title in columns], rows, list(range(len(rows))), "row")


def _from_items(name: str, items: list[Any], places: list[Any], unit: str) -> Sheet:
    """Records, whose keys may vary in letter case, or rows without names."""
    titles: dict[str, str] = {}
    records = []
    for item, place in zip(items, places, strict=True):
        if not isinstance(item, Mapping | list | tuple):
            raise ValueError(
                f"{name}, {unit} {place}: wanted a record with a text and a label, but found {item!r:.60}."
            )
        pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
        records.append(
            {titles.setdefault(str(key).strip().casefold(), str(key).strip()): v for key, v in pairs}
        )
        if len(records[-1]) < len(item):
            raise ValueError(
                f"{name}, {unit} {place}: some of the keys {listing(item)} differ only in letter case. "
                "Rename one."
            )
    header = list(titles.values())
    return Sheet(name, header, [[record.get(title) for title in header] for record in records], places, unit)


def _spelt(sheet: Sheet) -> Sheet:
    return sheet._replace(rows=[[spelt(cell) for cell in row] for row in sheet.rows])


def spelt(cell: Any) -> Any:
    """A file's value as a CSV would spell it, so that every format gives the same table."""
    if isinstance(cell, float):
        return (
            None if cell != cell else str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else str(cell)
        )
    return cell if cell is None or isinstance(cell, str | list | dict | bytes) else str(cell)
