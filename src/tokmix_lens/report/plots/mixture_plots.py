"""Plots of the Token-Mixture studies."""

from itertools import cycle

import pandas as pd
from plotly.graph_objects import Figure

from tokmix_lens.core.messages import listing
from tokmix_lens.mixture import baselines
from tokmix_lens.report.plots.shared_layout import COLOURS, bars, draw, escaped, finished, panels, prepared

_COLOUR_OF = dict(zip(baselines.METHODS, cycle(COLOURS), strict=False))
_BY_METHOD = {
    "color_discrete_map": {f"{name}, {baselines.RECIPE}": colour for name, colour in _COLOUR_OF.items()}
    | _COLOUR_OF
}
_DASHES = {"mixture": "solid", "baseline": "dash", "control": "dot"}


def accuracy_by_layer(table: pd.DataFrame, k: int | None = None) -> Figure:
    """Test accuracy at each site, from `sweep`, at one K: by default the least.

    It also takes a probe's `sites_`.
    """
    if isinstance(table, pd.DataFrame) and "log_loss" in table:
        rows = prepared(table, ["site", "accuracy"], "find_mixture, in sites_,")
        figure = draw(
            "line", rows.astype({"site": str}), x="site", y="accuracy", markers=True, hover_data=["log_loss"]
        )
        return (
            finished(figure, "Validation accuracy by site", 240)
            .update_yaxes(tickformat=".0%")
            .update_xaxes(type="category")
        )
    rows = prepared(table, ["method", "role", "k", "site", "accuracy"], "sweep")
    k = int(rows["k"].min()) if k is None else k
    if k not in set(rows["k"].dropna()):
        raise ValueError(
            f"k must be one of {listing(sorted(map(int, set(rows['k'].dropna()))))}, but is {k!r}."
        )
    rows = rows[(rows["k"].fillna(k) == k) & rows["site"].notna()].copy()
    rows["site"] = rows["site"].map(lambda site: str(int(site)) if isinstance(site, float) else str(site))
    figure = draw(
        "line",
        rows,
        x="site",
        y="accuracy",
        color="method",
        hover_data=["low", "high"],
        **_BY_METHOD,
        **panels(rows, "task"),
    )
    return (
        finished(_dashed(figure, rows), f"Test accuracy by site, K = {k}", apart="y")
        .update_yaxes(tickformat=".0%")
        .update_xaxes(type="category")
    )


def accuracy_by_k(table: pd.DataFrame) -> Figure:
    """Test accuracy for each K at the site chosen on validation, from `sweep`.

    Methods without a K are level lines.
    """
    rows = prepared(table, ["method", "role", "k", "chosen", "accuracy"], "sweep")
    rows = rows[rows["chosen"]].astype({"k": float})
    ends = [rows[rows["k"].isna()].assign(k=k) for k in (rows["k"].min(), rows["k"].max())]
    rows = pd.concat([rows.dropna(subset="k"), *ends], ignore_index=True)
    rows.loc[rows["role"] != "mixture", ["low", "high"]] = float("nan")
    options = _BY_METHOD | bars(rows, "y", "accuracy") | panels(rows, "task")
    figure = draw(
        "line",
        rows,
        x="k",
        y="accuracy",
        color="method",
        log_x=True,
        markers=True,
        labels={"k": "tokens allowed"},
        **options,
    )
    figure.update_traces(marker_size=4).update_xaxes(dtick=1)
    return finished(_dashed(figure, rows), "Test accuracy by token budget", apart="y").update_yaxes(
        tickformat=".0%"
    )


def _dashed(figure: Figure, rows: pd.DataFrame) -> Figure:
    roles = dict(zip(rows["method"], rows["role"], strict=True))
    return figure.for_each_trace(
        lambda t: t.update(
            line={"dash": _DASHES[roles[t.name]], "width": 3 if roles[t.name] == "mixture" else 1.5}
        )
    )


def tokens(table: pd.DataFrame, most: int = 20) -> Figure:
    """The leading tokens of a probe's `tokens_`, by importance, or of a direction's `tokens`, by weight."""
    rows = prepared(table, ["token_id", "token", "weight"], "a probe's tokens_ or a direction's tokens")
    options = panels(rows, "task", "solver", "name", gap=0.16)
    keys = ["panel"] if options else []
    rows = rows.drop_duplicates([*keys, "token_id"])
    rows = (rows.groupby("panel").head(most) if options else rows[:most]).assign(
        token=lambda t: '"' + t["token"].map(str) + '"'
    )
    if "label" in rows:
        rows, options = rows.astype({"label": str}), options | {"color": "label"}
    figure = draw("bar", rows, x="importance" if "importance" in rows else "weight", y="token", **options)
    figure = finished(figure, "Tokens", 60 + 20 * min(most, len(rows)), apart="xy")
    return figure.update_yaxes(type="category", categoryorder="total ascending", title="", dtick=1)


def knock_out(table: pd.DataFrame) -> Figure:
    """Accuracy lost without each class's top tokens and without random ones, from `knock_out`."""
    rows = prepared(table, ["label", "removed", "drop", "random_drop"], "knock_out").astype({"label": str})
    if "keep_mean" in rows and rows["keep_mean"].any():
        rows = rows[rows["keep_mean"]].copy()
    options = panels(rows, "task", "solver")
    rows["low"], rows["high"] = rows["low"] + rows["random_drop"], rows["high"] + rows["random_drop"]
    control = rows.drop_duplicates([*["panel"] * bool(options), "removed"]).drop(
        columns=["low", "high", "tokens"]
    )
    rows = pd.concat(
        [control.assign(label="(random tokens)", drop=control["random_drop"]), rows], ignore_index=True
    )
    labels = {"removed": "tokens removed", "drop": "accuracy lost"}
    figure = draw(
        "line",
        rows,
        x="removed",
        y="drop",
        color="label",
        markers=True,
        labels=labels,
        **bars(rows, "y", "drop"),
        **options,
    )
    figure.update_traces(
        marker_color="#868e96", line={"color": "#868e96", "dash": "dot"}, selector={"name": "(random tokens)"}
    )
    return finished(figure, "Knock-out", 250).update_xaxes(type="category").update_yaxes(tickformat=".0%")


def stability(table: pd.DataFrame, most: int = 20) -> Figure:
    """How often the probe's leading tokens come back on half of the data, from `stability`."""
    rows = prepared(table, ["token", "label", "in_probe", "frequency"], "stability").astype({"label": str})
    options = panels(rows, "task", "solver", gap=0.16)
    rows = rows[rows["in_probe"]]
    rows = (rows.groupby("panel").head(most) if options else rows[:most]).assign(
        token=lambda t: '"' + t["token"].map(str) + '"'
    )
    figure = draw(
        "scatter",
        rows,
        x="frequency",
        y="token",
        color="label",
        range_x=[-0.05, 1.05],
        **bars(rows, "x", "frequency"),
        **options,
    )
    figure = finished(
        figure, "Share of refits that choose each token", 60 + 20 * min(most, len(rows)), apart="y"
    )
    return figure.update_yaxes(type="category", categoryorder="total ascending", title="", dtick=1)


def overlap(table: pd.DataFrame) -> Figure:
    """The Jaccard index of each pair of tasks beside chance, from `token_overlap`."""
    rows = prepared(table, ["first", "second", "jaccard", "chance"], "token_overlap")
    rows["pair"], options = rows["first"].map(str) + " / " + rows["second"].map(str), panels(rows, "solver")
    figure = draw(
        "bar",
        rows,
        x=["jaccard", "chance"],
        y="pair",
        barmode="group",
        labels={"value": "Jaccard index", "pair": ""},
        **options,
    )
    return finished(figure, "Tokens shared between tasks", 80 + 35 * rows["pair"].nunique())


def alignment(table: pd.DataFrame) -> Figure:
    """Each direction's z-score under each null, from `feature_alignment`."""
    rows = prepared(table, ["direction", "metric", "null", "z"], "feature_alignment").astype(
        {"direction": str}
    )
    if "task" in rows:
        rows["direction"] = rows["task"].map(str) + ": " + rows["direction"]
    options = panels(rows, "solver", "metric")
    figure = draw(
        "bar", rows, x="z", y="direction", color="null", barmode="group", hover_data=["value", "p"], **options
    )
    return finished(
        figure, "Alignment with the dictionary", 80 + 30 * rows["direction"].nunique()
    ).update_yaxes(type="category", title="")


def brain(table: pd.DataFrame, region: str = "all", metric: str = "meta-correlation") -> Figure:
    """The subjects' mean on held-out words at the least K, beside both nulls, from `brain_alignment`."""
    rows = prepared(
        table,
        ["subject", "region", "k", "site", "words", "metric", "value", "null", "made_up"],
        "brain_alignment",
    )
    rows = rows[
        (rows["region"] == escaped(region)) & (rows["metric"] == metric) & (rows["words"] == "held out")
    ]
    if not len(rows):
        raise ValueError(
            f"The table has no {metric!r} for region {region!r}. Its regions are "
            f"{listing(table['region'].unique(), 20)}."
        )
    subject = "mean" if "mean" in set(rows["subject"]) else rows["subject"].iloc[0]
    rows = rows[(rows["subject"] == subject) & (rows["k"] == rows["k"].min())].astype({"site": str})
    names = {"value": "the probe", "null": "words shuffled", "made_up": "a made-up score"}
    rows, options = rows.rename(columns=names), panels(rows, "solver")
    rows["panel"] = rows.get("solver")
    figure = draw(
        "line", rows, x="site", y=list(names.values()), markers=True, labels={"value": metric}, **options
    )
    return finished(figure, f"Brain alignment on held-out words, K = {rows['k'].iloc[0]}").update_xaxes(
        type="category"
    )
