"""Tables as files for spreadsheets."""

import os
from pathlib import Path

import pandas as pd

from tokmix_lens.core import saving


def write_csv(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write a table whole or not at all. Text that would run as a formula gets a leading quote."""
    safe = table.map(
        lambda cell: f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
    )
    saving.write_file(Path(path), safe.to_csv(index=False).encode())
