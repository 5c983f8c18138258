"""Set each dictionary's figures beside its controls'."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.core.statistics import ratio_interval
from tokmix_lens.evals.intervals import summarised

# Each metric's unit, and whether more is better (1), less is (-1), or neither (0).
_METRICS = {
    "mpc": ("Pearson r", 1),
    "mpc_held_out": ("Pearson r", 1),
    "mpc_linear": ("Pearson r", 1),
    "mpc_linear_held_out": ("Pearson r", 1),
    "rank_fraction": ("share of codes", 0),  # The paper prefers less, but dead codes score 0.
    "mse": ("raw units squared, summed over dimensions", -1),
    "error_norm": ("raw units", -1),
    "fvu": ("share of variance", -1),
    "l0": ("codes a token", 0),
    "top1_match": ("share of positions", 1),
    "top10_overlap": ("share of tokens", 1),
    "js": ("nats", -1),
    "kl": ("nats", -1),
    "ce_clean": ("nats", 0),
    "ce_zeroed": ("nats", 0),
    "ce_spliced": ("nats", -1),
    "ce_increase": ("nats", -1),
    "ce_recovered": ("share of the loss from zeroing", 1),
}
_OF_RECONSTRUCTION = [name for name in _METRICS if not name.startswith(("mpc", "rank"))]
_ROUNDING = {"fvu": 1e-8, "kl": 1e-6}  # Below these, a verdict would only rank rounding errors.
BEATS = "beats every control"
_COLUMNS = ["control", "margin", "margin_low", "margin_high", "verdict"]


class Comparison(pd.DataFrame):
    """A DataFrame that a notebook shows as metrics by dictionaries.

    Whatever is made from it is a plain one.
    """

    def _repr_html_(self) -> str | None:
        from tokmix_lens.report.summaries import summary

        whole = {"dictionary", "metric", "value", "low", "high", "unit", "verdict"} <= set(self.columns)
        return summary(self)._repr_html_() if whole else super()._repr_html_()


def judged(items: pd.DataFrame, controls: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Summarise scores by item, and add to each dictionary's rows how they stand to its `controls`.

    `margin` is the lead over the control that is hardest to beat, on the same items, so that positive is
    better. Its whole interval must be above zero for every control before a dictionary beats them.
    """
    table = summarised(items)
    groups = {key: group.set_index("item") for key, group in items.groupby(["dictionary", "metric"])}
    rows = [
        _against(groups, name, metric, controls.get(name))
        for name, metric in zip(table["dictionary"], table["metric"], strict=True)
    ]
    units = [_METRICS.get(metric, ("AUC", 1))[0] for metric in table["metric"]]
    return Comparison(table.assign(unit=units).join(pd.DataFrame(rows, columns=_COLUMNS)))


def _against(
    groups: dict[Any, pd.DataFrame], name: str, metric: str, controls: Sequence[str] | None
) -> tuple[Any, ...]:
    better, own = _METRICS.get(metric, ("AUC", 1))[1], groups[name, metric]
    if not controls or not better:
        return "", np.nan, np.nan, np.nan, "" if controls is not None else "control"
    errors = [groups[name, each] for each in _ROUNDING if (name, each) in groups]
    if (
        metric in _OF_RECONSTRUCTION
        and errors
        and errors[0]["total"].sum() < _ROUNDING[errors[0]["metric"].iloc[0]] * errors[0]["weight"].sum()
    ):
        return "", np.nan, np.nan, np.nan, "exact, as any complete basis is"
    margins = {}
    for control in controls:
        lead = better * (own["total"] - groups[control, metric]["total"].loc[own.index])
        margins[control] = ratio_interval(lead.to_numpy(), own["weight"].to_numpy())[:3]
    if len(own) < 2:
        return "", np.nan, np.nan, np.nan, "too few items to judge"
    lost = [control for control in controls if margins[control][2] < 0]
    unbeaten = [control for control in controls if not margins[control][1] > 0]
    control = min(lost or unbeaten or controls, key=lambda each: margins[each][0])
    verdict = f"worse than {control}" if lost else f"not shown to beat {control}" if unbeaten else BEATS
    return control, *margins[control], verdict
