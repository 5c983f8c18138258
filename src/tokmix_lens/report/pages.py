"""One page for a study's results."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tokmix_lens.core.save_table import with_index
from tokmix_lens.core.table_kinds import Kind
from tokmix_lens.core.views import Summarised, View, check_page, fragment, write_page
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.report import plots
from tokmix_lens.report.comparison_view import comparison_view
from tokmix_lens.report.plots.shared_layout import WrongTableError

_ROWS_SHOWN = 200
_SEVERAL_PLOTS: dict[str, list[Any]] = {
    "comparison": [comparison_view, plots.comparison],
    "sweep": [plots.accuracy_by_k, plots.accuracy_by_layer],
}
_PLOTS = {kind: _SEVERAL_PLOTS.get(kind) or [getattr(plots, kind)] for kind in get_args(Kind)}
"""What is drawn for each kind of table: as a rule, the plot of the same name."""


def save_report(results: Any, path: str | os.PathLike[str], *, title: str = "Report") -> Path:
    """Write one HTML file that needs no network. It replaces an earlier page of ours, and no other file.

    `results` is a probe, direction or dictionary, a study's table, a view or a figure; or a dict of these by
    heading, as the `reproduce` functions return. Each table gets its first 200 rows, and the plots of its
    `attrs["kind"]`. One that has no kind, as one read from a file, takes its heading as its kind.
    """
    check_page(path)
    named = results if isinstance(results, Mapping) else {"Results": results}
    sections, drawn = [], False
    for heading, thing in named.items():
        parts, table = _parts(thing, str(heading))
        sections.append((str(heading), list(map(_markup, parts)), table is not None and _table(table)))
        drawn |= any(isinstance(part, Figure) for part in parts)
    # A probe's own view opens with its notice, so only those further down need one at the top.
    notices = [
        fragment("notice", f"{heading}: {thing.chance_notice()}")
        for heading, thing in list(named.items())[1:]
        if isinstance(thing, TokenMixtureProbe) and thing.chance_notice()
    ]
    script = drawn and Markup(get_plotlyjs())
    return write_page(path, "page.html", title=title, notices=notices, sections=sections, plotly=script)


def _parts(thing: Any, heading: str) -> tuple[list[View | Figure], pd.DataFrame | None]:
    """What a section shows, and the table beneath it."""
    if isinstance(thing, View | Figure):
        return [thing], None
    if isinstance(thing, TokenMixtureProbe):
        by_site = [plots.accuracy_by_layer(thing.sites_)] if len(getattr(thing, "sites_", ())) > 1 else []
        return [thing.summary(), plots.tokens(thing.tokens_), *by_site], thing.tokens_
    if isinstance(thing, Summarised):
        history = getattr(thing, "history", pd.DataFrame())
        curves = [] if history.empty else [plots.training(history)]
        return [thing.summary(), *curves], None
    if not isinstance(thing, pd.DataFrame):
        raise TypeError(
            "A report takes probes, directions, dictionaries, tables, views and figures, but got a "
            f"{type(thing).__name__}."
        )
    kind = str(thing.attrs.get("kind", heading.lower().replace(" ", "_")))
    try:
        parts = [draw(thing) for draw in _PLOTS.get(kind, [])]
    except WrongTableError:  # pandas keeps the kind on a table that has lost columns.
        return [], thing
    if parts and "chosen" in thing:
        return parts, thing.sort_values("chosen", ascending=False, kind="stable")
    return parts, thing


def _markup(part: View | Figure) -> Markup:
    if isinstance(part, View):
        return part.html
    return Markup(part.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False}))


def _table(table: pd.DataFrame) -> Markup:
    table = with_index(table)
    rows = table[:_ROWS_SHOWN].astype(object).to_numpy().tolist()
    return fragment("table", list(table.columns), rows, len(table) - len(rows))
