"""Plots of the Token-Mixture studies."""

from itertools import cycle
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from tokmix_lens.core.messages import listing
from tokmix_lens.mixture import baselines
from tokmix_lens.report.plots.shared_layout import (
    CATEGORIES,
    COLOURS,
    NAMES,
    PERCENT,
    UNSHARED,
    WrongTableError,
    draw,
    escaped,
    finished,
    panels,
    prepared,
)

_COLOUR_OF = dict(zip(baselines.METHODS, cycle(COLOURS), strict=False))
_COLOUR_OF |= {f"{name}, {baselines.RECIPE}": colour for name, colour in _COLOUR_OF.items()}
_RANKED = NAMES | UNSHARED | {"categoryorder": "total ascending"}
_DASHES = {"mixture": "solid", "baseline": "dash", "control": "dot"}


def accuracy_by_layer(table: pd.DataFrame, k: int | None = None) -> Figure:
    """Test accuracy at each site, from `sweep`, at one K: by default the least.

    It also takes a probe's `sites_`.
    """
    if isinstance(table, pd.DataFrame) and "log_loss" in table:
        rows = prepared(table, ["site", "accuracy"], "find_mixture, in sites_,").astype({"site": str})
        figure = draw("line", rows, "site", "accuracy", markers=True, hover_data=["log_loss"])
        return finished(figure, "Validation accuracy by site", 240, x=CATEGORIES, y=PERCENT)
    rows = prepared(table, ["method", "role", "k", "site", "accuracy", "low", "high"], "sweep")
    budgets = sorted(map(int, set(rows["k"].dropna())))
    if not budgets:
        raise WrongTableError(
            "Wanted some of a sweep's rows that have a K, such as the mixture's, but got none."
        )
    k = budgets[0] if k is None else k
    if k not in budgets:
        raise ValueError(f"k must be one of {listing(budgets)}, but is {k!r}.")
    rows = rows[(rows["k"].fillna(k) == k) & rows["site"].notna()].copy()
    rows["site"] = rows["site"].map(lambda site: str(int(site)) if isinstance(site, float) else str(site))
    figure = _method_lines(rows, "site", hover_data=["low", "high"])
    return finished(figure, f"Test accuracy by site, K = {k}", x=CATEGORIES, y=PERCENT | UNSHARED)


def accuracy_by_k(table: pd.DataFrame) -> Figure:
    """Test accuracy for each K at the site chosen on validation, from `sweep`.

    Methods without a K are level lines.
    """
    rows = prepared(table, ["method", "role", "k", "chosen", "accuracy"], "sweep")
    rows = rows[rows["chosen"]].astype({"k": float})
    ends = [rows[rows["k"].isna()].assign(k=k) for k in (rows["k"].min(), rows["k"].max())]
    rows = pd.concat([rows.dropna(subset="k"), *ends], ignore_index=True)
    rows.loc[rows["role"] != "mixture", ["low", "high"]] = float("nan")
    figure = _method_lines(rows, "k", bars="y", log_x=True, markers=True, labels={"k": "tokens allowed"})
    figure.update_traces(marker_size=4)
    return finished(figure, "Test accuracy by token budget", x={"dtick": 1}, y=PERCENT | UNSHARED)


def _method_lines(rows: pd.DataFrame, x: str, **options: Any) -> Figure:
    """A line of accuracy for each method, in the method's colour and its role's dashes."""
    options |= panels(rows, "task")
    figure = draw("line", rows, x, "accuracy", "method", color_discrete_map=_COLOUR_OF, **options)
    roles = dict(zip(rows["method"], rows["role"], strict=True))
    for trace in figure.data:
        role = roles[trace.name]
        trace.line.update(dash=_DASHES[role], width=3 if role == "mixture" else 1.5)
    return figure


def tokens(table: pd.DataFrame, most: int = 20) -> Figure:
    """The leading tokens of a probe's `tokens_`, by importance, or of a direction's `tokens`, by weight."""
    rows = prepared(table, ["token_id", "token", "weight"], "a probe's tokens_ or a direction's tokens")
    options = panels(rows, "task", "solver", "name", gap=0.16)
    rows = _leading(rows.drop_duplicates(["panel", "token_id"]), most)
    if "label" in rows:
        rows["label"] = rows["label"].astype(str)
        options["color"] = "label"
    figure = draw("bar", rows, "importance" if "importance" in rows else "weight", "token", **options)
    return finished(figure, "Tokens", 60 + 20 * min(most, len(rows)), x=UNSHARED, y=_RANKED)


def _leading(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    """The first rows of each panel, with quotes around each token to show its spaces."""
    rows = rows.groupby("panel").head(most)
    return rows.assign(token='"' + rows["token"].map(str) + '"')


def knock_out(table: pd.DataFrame) -> Figure:
    """Accuracy lost without each class's top tokens and without random ones, from `knock_out`."""
    columns = ["label", "removed", "drop", "random_drop", "low", "high"]
    rows = prepared(table, columns, "knock_out").astype({"label": str})
    if "keep_mean" in rows and rows["keep_mean"].any():
        rows = rows[rows["keep_mean"]].copy()
    options = panels(rows, "task", "solver")
    rows["low"], rows["high"] = rows["low"] + rows["random_drop"], rows["high"] + rows["random_drop"]
    control = rows.drop_duplicates(["panel", "removed"]).drop(columns=["low", "high"])
    control = control.assign(label="(random tokens)", drop=control["random_drop"])
    rows = pd.concat([control, rows], ignore_index=True)
    labels = {"removed": "tokens removed", "drop": "accuracy lost"}
    figure = draw("line", rows, "removed", "drop", "label", bars="y", markers=True, labels=labels, **options)
    figure.update_traces(
        marker_color="#868e96", line={"color": "#868e96", "dash": "dot"}, selector={"name": "(random tokens)"}
    )
    return finished(figure, "Knock-out", 250, x=CATEGORIES, y=PERCENT)


def stability(table: pd.DataFrame, most: int = 20) -> Figure:
    """How often the probe's leading tokens come back on half of the data, from `stability`."""
    rows = prepared(table, ["token", "label", "in_probe", "frequency"], "stability").astype({"label": str})
    options = panels(rows, "task", "solver", gap=0.16)
    rows = _leading(rows[rows["in_probe"]], most)
    figure = draw("scatter", rows, "frequency", "token", "label", bars="x", range_x=[-0.05, 1.05], **options)
    height = 60 + 20 * min(most, len(rows))
    return finished(figure, "Share of refits that choose each token", height, y=_RANKED)


def overlap(table: pd.DataFrame) -> Figure:
    """The Jaccard index of each pair of tasks beside chance, from `token_overlap`."""
    rows = prepared(table, ["first", "second", "jaccard", "chance"], "token_overlap")
    rows["pair"] = rows["first"].map(str) + " / " + rows["second"].map(str)
    options = panels(rows, "solver")
    labels = {"value": "Jaccard index", "pair": ""}
    figure = draw("bar", rows, ["jaccard", "chance"], "pair", barmode="group", labels=labels, **options)
    return finished(figure, "Tokens shared between tasks", 80 + 35 * rows["pair"].nunique())


def alignment(table: pd.DataFrame) -> Figure:
    """Each direction's z-score under each null, from `feature_alignment`."""
    rows = prepared(table, ["direction", "metric", "null", "z", "value", "p"], "feature_alignment")
    rows["direction"] = rows["direction"].astype(str)
    if "task" in rows:
        rows["direction"] = rows["task"].map(str) + ": " + rows["direction"]
    options = panels(rows, "solver", "metric")
    options["hover_data"] = ["value", "p"]
    figure = draw("bar", rows, "z", "direction", "null", barmode="group", **options)
    height = 80 + 30 * rows["direction"].nunique()
    return finished(figure, "Alignment with the dictionary", height, y=CATEGORIES | {"title": ""})


def brain(table: pd.DataFrame, region: str = "all", metric: str = "meta-correlation") -> Figure:
    """The subjects' mean on held-out words at the least K, beside both nulls, from `brain_alignment`."""
    columns = ["subject", "region", "k", "site", "words", "metric", "value", "null", "made_up"]
    rows = prepared(table, columns, "brain_alignment")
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
    rows = rows.rename(columns=names)
    options = panels(rows, "solver")
    figure = draw("line", rows, "site", [*names.values()], markers=True, labels={"value": metric}, **options)
    return finished(figure, f"Brain alignment on held-out words, K = {rows['k'].iloc[0]}", x=CATEGORIES)
