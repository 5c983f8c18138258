"""Plots of steering and patching."""

import pandas as pd
import plotly.graph_objects as go
from plotly.graph_objects import Figure

from tokmix_lens.report.plots.figures import bars, draw, finished, prepared


def steering(table: pd.DataFrame, x: str = "kl") -> Figure:
    """The judged effect against its cost in `"kl"`, or against `"alpha"`, from `evaluate_steering`."""
    rows = prepared(table, ["method", "sign", x, "effect"], "evaluate_steering")
    rows = rows[rows["sign"] != 0].dropna(subset=x)
    start = (
        rows[rows["method"] != "prompt"]
        .drop_duplicates(["method", "sign"])
        .assign(effect=0.0, low=0.0, high=0.0, **{x: 0.0})
    )
    rows = pd.concat([start, rows.sort_values(x, key=abs)], ignore_index=True)
    rows["push"] = rows["sign"].map({1: "toward", -1: "away"})
    labels = {"kl": "KL on neutral text (nats)", "effect": "change in the judge's score"}
    figure = draw(
        "line",
        rows,
        x=x,
        y="effect",
        color="method",
        line_dash="push",
        markers=True,
        labels=labels,
        hover_data=["alpha", "wrong_way"],
        **bars(rows, "y", "effect"),
    )
    return finished(figure, "Steering toward the concept and away from it", 360)


def patching(table: pd.DataFrame) -> Figure:
    """A heat map of the share recovered at each site and position, from `activation_patching`."""
    rows = prepared(table, ["site", "position", "token", "recovered"], "activation_patching").astype(
        {"site": str}
    )
    rows["where"] = rows["position"].map(str) + " " + rows["token"]
    grid = rows.pivot(index="site", columns="where", values="recovered").loc[
        rows["site"].unique(), rows["where"].unique()
    ]
    reach = max(abs(rows["recovered"]).max(), 1e-9)
    heat = go.Heatmap(
        z=grid.to_numpy(),
        x=list(grid.columns),
        y=list(grid.index),
        zmin=-reach,
        zmax=reach,
        colorscale="RdBu",
        colorbar={"tickformat": ".0%"},
        hovertemplate="site %{y}, position %{x}: %{z:.1%}<extra></extra>",
    )
    figure = finished(Figure(heat), "Share of the logit difference recovered", 120 + 22 * len(grid))
    return figure.update_xaxes(type="category", title="position and clean token").update_yaxes(
        type="category", title="site"
    )
