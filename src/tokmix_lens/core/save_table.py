"""Tables as CSV for spreadsheets, and as JSON for programs."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from tokmix_lens.core import saving

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def save_table(table: pd.DataFrame, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a table as `.csv` or as `.json`, whole or not at all.

    In a CSV file, text that a spreadsheet would run as a formula gets a leading quote; a number such as
    `-1` does not. JSON is a list of records with every text as it is. In both, bytes
    are in hexadecimal.
    """
    target = Path(path).expanduser()
    if not isinstance(table, pd.DataFrame) or target.suffix.lower() not in (".csv", ".json"):
        raise ValueError(
            f"Wanted a DataFrame and a .csv or .json path, but got a {type(table).__name__} and {target}."
        )
    table = with_index(table)
    if target.suffix.lower() == ".csv":
        inert = table.astype(object).map(_inert).rename(columns=_inert)
        content = inert.to_csv(index=False, lineterminator="\r\n")
    else:
        content = as_json(table)
    saving.write_guarded(target, content.encode(), overwrite)
    return target


def with_index(table: pd.DataFrame) -> pd.DataFrame:
    """With its index as columns, unless that only numbers the rows."""
    numbered = table.index.name is None and table.index.dtype.kind in "iu"
    return table.reset_index(drop=numbered, allow_duplicates=True)


def save_tables(folder: Path, tables: dict[str, pd.DataFrame]) -> None:
    """Write each table in both forms, in a folder that is ours."""
    for name, table in tables.items():
        for suffix in ("csv", "json"):
            save_table(table, folder / f"{name}.{suffix}", overwrite=True)


def as_json(value: Any) -> str:
    """Strict JSON, with tables as lists of records and missing numbers as null."""
    return json.dumps(_plain(value), indent=1, ensure_ascii=False, allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float) else str(value)


def _inert(cell: Any) -> Any:
    cell = cell.hex() if isinstance(cell, bytes) else cell
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@")) else cell
