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
# Settings of an axis, for `finished`. With UNSHARED, each panel has that axis to itself.
CATEGORIES = {"type": "category"}
NAMES = {"type": "category", "title": "", "dtick": 1}
PERCENT = {"tickformat": ".0%"}
UNSHARED = {"matches": None, "showticklabels": True}


class WrongTableError(ValueError):
    """A table lacks the columns or the rows that a plot needs."""


def check_table(table: Any, columns: Sequence[str], maker: str) -> None:
    """Refuse anything but a table that has these columns and some rows."""
    found = list(table.columns) if isinstance(table, pd.DataFrame) else []
    if not {*columns} <= {*found} or not len(table):
        shown = f"{len(table)} rows of {listing(found, 20)}" if found else f"a {type(table).__name__}"
        raise WrongTableError(
            f"Wanted the table that {maker} gives, with {listing(columns)}, but got {shown}."
        )


def prepared(table: Any, columns: Sequence[str], maker: str) -> pd.DataFrame:
    """A checked copy with its text escaped, since Plotly reads tags, dollars and `%{...}` fields."""
    check_table(table, columns, maker)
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


def panels(table: pd.DataFrame, *columns: str, across: int = 2, gap: float = 0.08) -> dict[str, Any]:
    """The arguments for a panel for each value of those of these columns that vary.

    The table gains a column `panel`, with each row's panel.
    """
    varying = [name for name in columns if name in table and table[name].nunique() > 1]
    if not varying:
        table["panel"] = ""
        return {}
    table["panel"] = table[varying].astype(object).map(str).agg(", ".join, axis=1)
    rows = -(-table["panel"].nunique() // across)
    return {
        "facet_col": "panel",
        "facet_col_wrap": across,
        "facet_row_spacing": 0.3 / (rows + 0.8),
        "facet_col_spacing": gap,
    }


def draw(
    kind: str,
    table: pd.DataFrame,
    x: Any,
    y: Any,
    color: str | None = None,
    *,
    bars: str = "",
    **options: Any,
) -> Figure:
    """A Plotly Express figure in our colours, in SVG so that it needs no WebGL.

    `bars` names the axis, `"x"` or `"y"`, along which each row's interval is drawn, if the table has one.
    """
    if bars and "low" in table and "high" in table:
        value = table[x if bars == "x" else y]
        options[f"error_{bars}"] = (table["high"] - value).rename("up")
        options[f"error_{bars}_minus"] = (value - table["low"]).rename("down")
    if kind != "bar":
        options["render_mode"] = "svg"
    figure = getattr(px, kind)(table, x=x, y=y, color=color, color_discrete_sequence=COLOURS, **options)
    thin = {"thickness": 1, "width": 3}
    return figure.update_traces(error_x=thin, error_y=thin)


def finished(figure: Figure, title: str, row_height: int = 330, *, x: Any = None, y: Any = None) -> Figure:
    """One look for all. `x` and `y` are settings for that axis of every panel."""
    figure.for_each_annotation(lambda note: note.update(text=note.text.partition("=")[2]))
    rows = len({axis.domain for axis in figure.select_yaxes()})
    figure.update_layout(
        template="plotly_white",
        title=title,
        height=110 + row_height * rows,
        legend_title_text="",
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
    )
    return figure.update_xaxes(x).update_yaxes(y)
