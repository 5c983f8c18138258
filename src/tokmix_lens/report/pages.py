"""One page for a study's results."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tokmix_lens.activations.rows import Activations
from tokmix_lens.core.table_files import with_index
from tokmix_lens.core.views import View, check_page, fragment, write_page
from tokmix_lens.dictionaries.dictionary import Dictionary
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.report import plots
from tokmix_lens.report.comparison_view import comparison_view
from tokmix_lens.steering.direction import Direction

_ROWS_SHOWN = 200
# A study's table is known by these columns.
_PLOTS: list[tuple[set[str], list[Callable[..., Any]]]] = [
    ({"role", "chosen", "saturates"}, [plots.accuracy_by_k, plots.accuracy_by_layer]),
    ({"token_id", "token", "weight"}, [plots.tokens]),
    ({"removed", "random_drop"}, [plots.knock_out]),
    ({"in_probe", "frequency"}, [plots.stability]),
    ({"jaccard", "chance"}, [plots.overlap]),
    ({"direction", "null_mean", "z"}, [plots.alignment]),
    ({"subject", "made_up"}, [plots.brain]),
    ({"effect", "wrong_way"}, [plots.steering]),
    ({"position", "recovered"}, [plots.patching]),
    ({"dictionary", "metric", "verdict", "unit"}, [comparison_view, plots.comparison]),
    ({"selection", "index"}, [plots.diversity]),
    ({"step", "fvu"}, [plots.training]),
    ({"norm", "surrogate", "metric"}, [plots.ablation]),
    ({"x", "y", "label"}, [plots.tsne]),
]


def save_report(results: Any, path: str | os.PathLike[str], *, title: str = "Report") -> Path:
    """Write one HTML file that needs no network. It replaces an earlier page of ours, and no other file.

    `results` is a probe, direction or dictionary, a study's table, a view or a figure; or a dict of these by
    heading, as the `reproduce` functions return. Each table gets its plots, and its first 200 rows.
    """
    check_page(path)
    named = results if isinstance(results, Mapping) else {"Results": results}
    found = {str(heading): _parts(thing) for heading, thing in named.items()}
    sections = [
        (
            heading[:1].upper() + heading[1:].replace("_", " "),
            list(map(_markup, parts)),
            table is not None and _table(table),
        )
        for heading, (parts, table) in found.items()
    ]
    drawn = any(isinstance(part, Figure) for parts, _ in found.values() for part in parts)
    # A probe's own view opens with its notice, so only those further down need one at the top.
    notices = [
        fragment("notice", f"{heading}: {thing.chance_notice()}")
        for heading, thing in list(named.items())[1:]
        if isinstance(thing, TokenMixtureProbe) and thing.chance_notice()
    ]
    return write_page(
        path,
        "page.html",
        title=title,
        notices=notices,
        sections=sections,
        plotly=drawn and Markup(get_plotlyjs()),
    )


def _parts(thing: Any) -> tuple[list[Any], pd.DataFrame | None]:
    if isinstance(thing, View | Figure):
        return [thing], None
    if isinstance(thing, TokenMixtureProbe):
        by_site = [plots.accuracy_by_layer(thing.sites_)] if len(getattr(thing, "sites_", ())) > 1 else []
        return [thing.summary(), plots.tokens(thing.tokens_), *by_site], thing.tokens_
    if isinstance(thing, Direction | Dictionary | Activations):
        history = getattr(thing, "history", None)
        return [
            thing.summary(),
            *([] if history is None or history.empty else [plots.training(history)]),
        ], None
    if not isinstance(thing, pd.DataFrame):
        raise TypeError(
            "A report takes probes, directions, dictionaries, tables, views and figures, but got a "
            f"{type(thing).__name__}."
        )
    makers = next((own for columns, own in _PLOTS if columns <= set(thing.columns)), [])
    if "entropy_bits" in set(thing.get("metric", ())):
        makers = [plots.sufficiency]
    shown = (
        thing.sort_values("chosen", ascending=False, kind="stable") if makers and "chosen" in thing else thing
    )
    return [make(thing) for make in makers if len(thing)], shown


def _markup(part: View | Figure) -> Markup:
    if isinstance(part, View):
        return part.html
    return Markup(part.to_html(full_html=False, include_plotlyjs=False, config={"displaylogo": False}))


def _table(table: pd.DataFrame) -> Markup:
    table = with_index(table)
    rows = table[:_ROWS_SHOWN].astype(object).to_numpy().tolist()
    return fragment("table", list(table.columns), rows, len(table) - len(rows))
