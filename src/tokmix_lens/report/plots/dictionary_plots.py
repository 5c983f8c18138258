"""Plots of dictionaries and their evaluations."""

import pandas as pd
from plotly.graph_objects import Figure

from tokmix_lens.core.messages import listing
from tokmix_lens.report.plots.shared_layout import NAMES, UNSHARED, draw, finished, panels, prepared

_COLOUR_OF = {
    "control": "#868e96",
    "beats every control": "#2f9e44",
    "not shown to beat them": "#e8590c",
    "no verdict": "#1f6feb",
}


def comparison(table: pd.DataFrame, metrics: list[str] | None = None) -> Figure:
    """Each dictionary beside the controls, a panel for each of `metrics`, from `compare`."""
    rows = prepared(table, ["dictionary", "metric", "value", "verdict"], "compare")
    if metrics is not None:
        if absent := [name for name in metrics if name not in set(rows["metric"])]:
            raise ValueError(
                f"The table has no {listing(absent)}. Its metrics are {listing(rows['metric'].unique(), 30)}."
            )
        rows = rows[rows["metric"].isin(metrics)].copy()
    verdict = rows["verdict"].fillna("").replace("", "no verdict")
    rows["kind"] = verdict.where(verdict.isin(list(_COLOUR_OF)), "not shown to beat them")
    options = panels(rows, "metric", across=3) | {"color_discrete_map": _COLOUR_OF}
    figure = draw("scatter", rows, "value", "dictionary", "kind", bars="x", hover_data=["verdict"], **options)
    names = rows["dictionary"].unique()
    figure.update_xaxes(title="").update_yaxes(categoryorder="array", categoryarray=names[::-1])
    return finished(figure, "Dictionaries and controls", 90 + 20 * len(names), x=UNSHARED, y=NAMES)


def tsne(table: pd.DataFrame) -> Figure:
    """A task's rows coloured by label, from `evals.tsne`."""
    rows = prepared(table, ["x", "y", "label"], "evals.tsne").astype({"label": str})
    return finished(draw("scatter", rows, "x", "y", "label"), "t-SNE of the codes", 420)


def diversity(table: pd.DataFrame) -> Figure:
    """The singular values of the chosen tokens' differences, from `evals.diversity`."""
    rows = prepared(table, ["selection", "index", "value"], "evals.diversity")
    figure = draw("line", rows, "index", "value", "selection", log_y=True, labels={"value": "singular value"})
    return finished(figure, "Do the head's rows span the stream?", y={"dtick": 1})


def sufficiency(table: pd.DataFrame) -> Figure:
    """A probe's entropy and accuracy beside shuffled labels, from `evals.sufficiency`."""
    rows = prepared(table, ["metric", "value"], "evals.sufficiency")
    shuffled = rows["metric"].str.endswith("_shuffled")
    rows["labels"] = shuffled.map({True: "shuffled labels", False: "true labels"})
    rows = rows.assign(metric=rows["metric"].str.removesuffix("_shuffled"), item=rows.get("item", "mean"))
    figure = draw("scatter", rows, "value", "item", "labels", bars="x", **panels(rows, "metric"))
    height = 90 + 18 * rows["item"].nunique()
    return finished(figure, "Do rows settle each concept?", height, x=UNSHARED, y=NAMES)


def training(table: pd.DataFrame) -> Figure:
    """Held-out metrics by step, from a dictionary's `history` or a reproduction's `curves`."""
    rows = prepared(table, ["step", "fvu"], "a dictionary, in history,")
    keys = [name for name in ("dictionary", "seed") if name in rows]
    metrics = [name for name in ("fvu", "penalty", "l0") if name in rows]
    rows = rows.melt(["step", *keys], metrics, "metric").dropna()
    groups = dict(zip(("color", "line_group"), keys, strict=False))
    figure = draw("line", rows, "step", "value", **groups, **panels(rows, "metric", across=3))
    for axis in {trace.yaxis for trace in figure.data}:
        values = [value for trace in figure.data if trace.yaxis == axis for value in trace.y]
        if 0 < 30 * min(values) < max(values):
            figure.layout[axis.replace("y", "yaxis")].update(type="log", dtick=1, exponentformat="e")
    return finished(figure, "Training, on held-out rows", 280, y=UNSHARED)


def ablation(table: pd.DataFrame) -> Figure:
    """Pair AUC, MPC and error for each norm, surrogate and `alpha`, from a reproduction's `ablation`."""
    rows = prepared(table, ["norm", "surrogate", "alpha", "metric", "value"], "reproduce_conca, in ablation,")
    rows = rows[rows["metric"].isin(["pair_auc", "mpc", "mpc_shuffled", "fvu", "diverged"])].copy()
    options = panels(rows, "metric", across=3)
    options["hover_data"] = [name for name in ("groups", "clip") if name in rows]
    figure = draw("scatter", rows, "alpha", "value", "norm", symbol="surrogate", log_x=True, **options)
    return finished(figure, "The ablation grid", 380, y=UNSHARED)
