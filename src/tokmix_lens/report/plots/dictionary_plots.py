"""Plots of dictionaries and their evaluations."""

import pandas as pd
from plotly.graph_objects import Figure

from tokmix_lens.core.messages import listing
from tokmix_lens.report.plots.shared_layout import bars, draw, finished, panels, prepared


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
    ).update_yaxes(type="category", title="", dtick=1)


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
    """Pair AUC, MPC and error for each norm, surrogate and `alpha`, from a reproduction's `ablation`."""
    rows = prepared(table, ["norm", "surrogate", "alpha", "metric", "value"], "reproduce_conca, in ablation,")
    rows = rows[rows["metric"].isin(["pair_auc", "mpc", "mpc_shuffled", "fvu", "diverged"])].copy()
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
