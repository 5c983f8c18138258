"""A result table says what kind it is, so that a report knows how to draw it."""

from typing import Literal, TypeVar

import pandas as pd

Table = TypeVar("Table", bound=pd.DataFrame)
Kind = Literal[
    "ablation",
    "alignment",
    "brain",
    "comparison",
    "diversity",
    "knock_out",
    "overlap",
    "patching",
    "stability",
    "steering",
    "sufficiency",
    "sweep",
    "tokens",
    "training",
    "tsne",
]


def of_kind(kind: Kind, table: Table) -> Table:
    """The same table, with `attrs["kind"]` set. pandas keeps that through selecting and sorting."""
    table.attrs["kind"] = kind
    return table
