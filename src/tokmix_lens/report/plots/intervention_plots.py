"""Plots of steering and patching."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

from tokmix_lens.report.plots.shared_layout import CATEGORIES, draw, finished, prepared

_OWN_COLUMNS = ["site", "position", "token", "where", "n"]


def steering(table: pd.DataFrame, x: str = "kl") -> Figure:
    """The judged effect against its cost in `"kl"`, or against `"alpha"`, from `evaluate_steering`."""
    rows = prepared(table, ["method", "sign", x, "effect", "alpha", "wrong_way"], "evaluate_steering")
    rows = rows[rows["sign"] != 0].dropna(subset=x)
    lines = rows[rows["method"] != "prompt"].drop_duplicates(["method", "sign"])
    start = lines.assign(effect=0.0, low=0.0, high=0.0, **{x: 0.0})
    rows = pd.concat([start, rows.sort_values(x, key=abs)], ignore_index=True)
    rows["push"] = rows["sign"].map({1: "toward", -1: "away"})
    labels = {"kl": "KL on neutral text (nats)", "effect": "change in the judge's score"}
    options: dict[str, Any] = {"labels": labels, "hover_data": ["alpha", "wrong_way"]}
    figure = draw("line", rows, x, "effect", "method", bars="y", line_dash="push", markers=True, **options)
    return finished(figure, "Steering toward the concept and away from it", 360)


def patching(table: pd.DataFrame) -> Figure:
    """A heat map of the share recovered at each site and position, from `activation_patching`.

    Several results in one table get a panel each, named by any column that you add, such as `method`.
    """
    rows = prepared(table, ["site", "position", "token", "recovered"], "activation_patching")
    rows["site"] = rows["site"].map(str)
    rows["where"] = rows["position"].map(str) + " " + rows["token"].fillna("").map(str)
    results = list(rows.groupby(_result_names(rows), sort=False))
    names = [f"result={name}" for name, _ in results] if len(results) > 1 else None
    figure = make_subplots(len(results), 1, subplot_titles=names)
    for place, (_, own) in enumerate(results, 1):
        grid = own.pivot(index="site", columns="where", values="recovered")
        grid = grid.loc[own["site"].unique(), own["where"].unique()]
        heat = go.Heatmap(
            z=grid.to_numpy(),
            x=list(grid.columns),
            y=list(grid.index),
            coloraxis="coloraxis",
            hovertemplate="site %{y}, position %{x}: %{z:.1%}<extra></extra>",
        )
        figure.add_trace(heat, place, 1)
    reach = max(abs(rows["recovered"]).max(), 1e-9)
    figure.update_coloraxes(cmin=-reach, cmax=reach, colorscale="RdBu", colorbar={"tickformat": ".0%"})
    figure.update_xaxes(title="position and clean token", row=len(results)).update_yaxes(title="site")
    height = 120 + 22 * rows["site"].nunique()
    return finished(figure, "Share of the logit difference recovered", height, x=CATEGORIES, y=CATEGORIES)


def _result_names(rows: pd.DataFrame) -> pd.Series:
    """Which result each row is from: by the columns that were added, or else by counting repeats."""
    cell = [rows["site"], rows["position"].map(str)]
    labels = rows.select_dtypes(exclude="float").drop(columns=_OWN_COLUMNS, errors="ignore")
    added = [name for name in labels if labels[name].nunique(dropna=False) > 1]
    names = rows[added].astype(object).map(str).agg(", ".join, axis=1) if added else pd.Series("", rows.index)
    repeat = rows.groupby([names, *cell]).cumcount() + 1
    return (names + " (" + repeat.map(str) + ")").str.strip() if repeat.max() > 1 else names
