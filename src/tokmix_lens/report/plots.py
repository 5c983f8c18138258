"""A plot for each study. Each takes the study's DataFrame, computes nothing, and returns a Plotly figure.

Bars are 95% intervals. A table with several tasks or solvers gets a panel for each.
"""

import pandas as pd
import plotly.graph_objects as go
from plotly.graph_objects import Figure

from tokmix_lens.core.checks import listing
from tokmix_lens.report.figures import COLOURS, bars, draw, escaped, finished, panels, prepared

__all__ = [
    "ablation",
    "accuracy_by_k",
    "accuracy_by_layer",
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
    "tokens",
    "training",
    "tsne",
]
_METHODS = ["token mixture", "paper's recipe", "linear probe", "difference in means", "random tokens", "MLP"]
_METHODS += [
    "non-negative L1",
    "shuffled labels",
    "Gaussian head",
    "rotated head",
    "text length",
    "majority class",
]
_BY_METHOD = {"color_discrete_map": dict(zip(_METHODS, COLOURS, strict=True))}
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


def comparison(table: pd.DataFrame, metrics: list[str] | None = None) -> Figure:
    """Each dictionary beside the controls, a panel for each of `metrics`, from `compare`."""
    rows = prepared(table, ["dictionary", "metric", "value", "verdict"], "compare")
    if metrics is not None:
        if absent := [name for name in metrics if name not in set(rows["metric"])]:
            raise ValueError(
                f"The table has no {listing(absent)}. Its metrics are {listing(rows['metric'].unique(), 30)}."
            )
        rows = rows[rows["metric"].isin(metrics)].copy()
    verdict = rows["verdict"].fillna("")
    rows["kind"] = verdict.where(
        verdict.isin(["control", "beats every control"]), "not shown to beat them"
    ).where(verdict != "", "no verdict")
    colours = {
        "control": "#868e96",
        "beats every control": "#2f9e44",
        "not shown to beat them": "#e8590c",
        "no verdict": "#1f6feb",
    }
    options = bars(rows, "x", "value") | panels(rows, "metric", across=3)
    figure = draw(
        "scatter",
        rows,
        x="value",
        y="dictionary",
        color="kind",
        color_discrete_map=colours,
        hover_data=["verdict"],
        **options,
    )
    figure = finished(
        figure, "Dictionaries and controls", 90 + 20 * rows["dictionary"].nunique(), apart="x"
    ).update_xaxes(title="")
    return figure.update_yaxes(
        type="category",
        categoryorder="array",
        categoryarray=rows["dictionary"].unique()[::-1],
        title="",
        dtick=1,
    )


def tsne(table: pd.DataFrame) -> Figure:
    """A task's rows coloured by label, from `evals.tsne`."""
    rows = prepared(table, ["x", "y", "label"], "evals.tsne").astype({"label": str})
    return finished(draw("scatter", rows, x="x", y="y", color="label"), "t-SNE of the codes", 420)


def diversity(table: pd.DataFrame) -> Figure:
    """The singular values of the chosen tokens' differences, from `evals.diversity`."""
    rows = prepared(table, ["selection", "index", "value"], "evals.diversity")
    figure = draw(
        "line", rows, x="index", y="value", color="selection", log_y=True, labels={"value": "singular value"}
    )
    return finished(figure, "Do the head's rows span the stream?").update_yaxes(dtick=1)


def sufficiency(table: pd.DataFrame) -> Figure:
    """A probe's entropy and accuracy beside shuffled labels, from `evals.sufficiency`."""
    rows = prepared(table, ["metric", "value"], "evals.sufficiency")
    rows["labels"] = (
        rows["metric"].str.endswith("_shuffled").map({True: "shuffled labels", False: "true labels"})
    )
    rows = rows.assign(metric=rows["metric"].str.removesuffix("_shuffled"), item=rows.get("item", "mean"))
    figure = draw(
        "scatter",
        rows,
        x="value",
        y="item",
        color="labels",
        **bars(rows, "x", "value"),
        **panels(rows, "metric"),
    )
    return finished(
        figure, "Do rows settle each concept?", 90 + 18 * rows["item"].nunique(), apart="x"
    ).update_yaxes(title="", dtick=1)


def training(table: pd.DataFrame) -> Figure:
    """Held-out metrics by step, from a dictionary's `history` or a reproduction's `curves`."""
    rows = prepared(table, ["step", "fvu"], "a dictionary, in history,")
    keys = [name for name in ("dictionary", "seed") if name in rows]
    rows = rows.melt(
        ["step", *keys], [name for name in ("fvu", "penalty", "l0") if name in rows], "metric"
    ).dropna()
    groups = dict(zip(("color", "line_group"), keys, strict=False))
    figure = draw("line", rows, x="step", y="value", **groups, **panels(rows, "metric", across=3))
    for axis in {trace.yaxis for trace in figure.data}:
        values = [value for trace in figure.data if trace.yaxis == axis for value in trace.y]
        if 0 < 30 * min(values) < max(values):
            figure.layout[axis.replace("y", "yaxis")].update(type="log", dtick=1, exponentformat="e")
    return finished(figure, "Training, on held-out rows", 280, apart="y")


def ablation(table: pd.DataFrame) -> Figure:
    """MPC and error for each norm, surrogate and `alpha`, from a ConCA reproduction's `ablation`."""
    rows = prepared(table, ["norm", "surrogate", "alpha", "metric", "value"], "reproduce_conca, in ablation,")
    rows = rows[rows["metric"].isin(["mpc", "mpc_held_out", "fvu", "diverged"])].copy()
    extra = [name for name in ("groups", "clip") if name in rows]
    options = panels(rows, "metric", across=3)
    figure = draw(
        "scatter",
        rows,
        x="alpha",
        y="value",
        color="norm",
        symbol="surrogate",
        log_x=True,
        hover_data=extra,
        **options,
    )
    return finished(figure, "The ablation grid", 380, apart="y")
