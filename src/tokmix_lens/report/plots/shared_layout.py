"""What all plots share."""

import html
from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.express as px
from plotly.graph_objects import Figure

from tokmix_lens.core.messages import listing

COLOURS = [
    "#1f6feb",
    "#e8590c",
    "#2f9e44",
    "#9c36b5",
    "#0c8599",
    "#e03131",
    "#a68b00",
    "#868e96",
    "#d6336c",
    "#5c4033",
    "#74b816",
    "#343a40",
    "#4dabf7",
]


def prepared(table: Any, columns: Sequence[str], maker: str) -> pd.DataFrame:
    """A copy with its text escaped, since Plotly reads tags, dollars and `%{...}` fields."""
    found = list(table.columns) if isinstance(table, pd.DataFrame) else []
    if not {*columns} <= {*found} or not len(table):
        shown = f"{len(table)} rows of {listing(found, 20)}" if found else f"a {type(table).__name__}"
        raise ValueError(f"Wanted the table that {maker} gives, with {listing(columns)}, but got {shown}.")
    table = pd.DataFrame(table).reset_index(drop=True)
    for name in table.columns[[dtype.kind not in "fiub" for dtype in table.dtypes]]:
        table[name] = table[name].astype(object).map(escaped)
    return table


def escaped(cell: Any) -> Any:
    """Text that Plotly shows as it is."""
    if isinstance(cell, list | tuple):
        cell = ", ".join(map(repr, cell))
    if isinstance(cell, str):
        return html.escape(cell, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")
    return cell


def bars(table: pd.DataFrame, axis: str, value: str) -> dict[str, Any]:
    """The arguments that draw each row's interval."""
    if "low" not in table:
        return {}
    return {
        f"error_{axis}": (table["high"] - table[value]).rename("up"),
        f"error_{axis}_minus": (table[value] - table["low"]).rename("down"),
    }


def panels(table: pd.DataFrame, *columns: str, across: int = 2, gap: float = 0.08) -> dict[str, Any]:
    """The arguments for a panel for each value of those of these columns that vary."""
    varying = [name for name in columns if name in table and table[name].nunique() > 1]
    if not varying:
        return {}
    table["panel"] = table[varying].astype(object).map(str).agg(", ".join, axis=1)
    rows = -(-table["panel"].nunique() // across)
    return {
        "facet_col": "panel",
        "facet_col_wrap": across,
        "facet_row_spacing": 0.3 / (rows + 0.8),
        "facet_col_spacing": gap,
    }


def finished(figure: Figure, title: str, row_height: int = 330, apart: str = "") -> Figure:
    """One look for all. `apart` names the axes, x or y, that each panel has to itself."""
    figure.for_each_annotation(lambda note: note.update(text=note.text.partition("=")[2]))
    rows = len({axis.domain for axis in figure.select_yaxes()})
    figure.update_layout(
        template="plotly_white",
        title=title,
        height=110 + row_height * rows,
        legend_title_text="",
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
    )
    for axis in apart:
        getattr(figure, f"update_{axis}axes")(matches=None, showticklabels=True)
    return figure


def draw(kind: str, table: pd.DataFrame, **options: Any) -> Figure:
    """A Plotly Express figure in our colours, in SVG so that it needs no WebGL."""
    options |= {} if kind == "bar" else {"render_mode": "svg"}
    figure = getattr(px, kind)(table, color_discrete_sequence=COLOURS, **options)
    thin = {"thickness": 1, "width": 3}
    return figure.update_traces(error_x=thin, error_y=thin)
