"""Set each dictionary's figures beside its controls'."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.evals.item_scores import interval_of, range_of, summarised
from tokmix_lens.report.comparison_view import comparison_view

# Each metric's unit, and whether more is better (1), less is (-1), or it gets no verdict (0).
# One that is not here gets none. One that rests on labels may get one only if it is at chance without them.
_OF_CONCEPTS = {
    "pair_auc": ("AUC", 1),
    r"auc_(\d+_shot|\d+_code|shifted)": ("AUC", 1),
    "mpc.*": ("Pearson r", 0),  # It is as high on shuffled words.
    "rank_fraction": ("share of codes", 0),  # The paper prefers less, but dead codes score 0.
}
_OF_RECONSTRUCTION = {
    "mse": ("raw units squared, summed over dimensions", -1),
    "error_norm": ("raw units", -1),
    "fvu": ("share of variance", -1),
    "l0": ("codes a token", 0),
    "outsized_rows": ("share of rows", 0),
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
_ROUNDING = {"fvu": 1e-8, "kl": 1e-6}  # Below these, a verdict would only rank rounding errors.
BEATS = "beats every control"
_COLUMNS = ["control", "margin", "margin_low", "margin_high", "verdict"]
_NO_MARGIN = ("", np.nan, np.nan, np.nan)


class Comparison(pd.DataFrame):
    """A DataFrame that a notebook shows as metrics by dictionaries.

    Whatever is made from it is a plain one.
    """

    def _repr_html_(self) -> str | None:
        whole = {"dictionary", "metric", "value", "low", "high", "unit", "verdict"} <= set(self.columns)
        return comparison_view(self)._repr_html_() if whole and len(self) else super()._repr_html_()


def judged(items: pd.DataFrame, controls: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Summarise scores by item, and add to each dictionary's rows how they stand to its `controls`.

    `margin` is the lead over the control that is hardest to beat, on the same items, so that positive is
    better. Its whole interval must be above zero for every control before a dictionary beats them.
    """
    table = summarised(items)
    keys = [name for name in ("item", "part") if name in items]
    groups = {key: group.set_index(keys) for key, group in items.groupby(["dictionary", "metric"])}
    rows = [
        _against(groups, name, metric, controls.get(name))
        for name, metric in zip(table["dictionary"], table["metric"], strict=True)
    ]
    units = [_described(metric)[0] for metric in table["metric"]]
    table = table.assign(unit=units).join(pd.DataFrame(rows, columns=_COLUMNS))
    return of_kind("comparison", Comparison(table))


def _described(metric: str) -> tuple[str, int]:
    known = _OF_CONCEPTS | _OF_RECONSTRUCTION
    return next((known[pattern] for pattern in known if re.fullmatch(pattern, metric)), ("", 0))


def _against(
    groups: dict[Any, pd.DataFrame], name: str, metric: str, controls: Sequence[str] | None
) -> tuple[Any, ...]:
    """One row's `_COLUMNS`. `controls` is None for a dictionary that is itself a control."""
    better, own = _described(metric)[1], groups[name, metric]
    if not controls or not better:
        return *_NO_MARGIN, "" if controls is not None else "control"
    error = next((each for each in _ROUNDING if (name, each) in groups), None)
    if metric in _OF_RECONSTRUCTION and error:
        items = groups[name, error]
        if items["total"].sum() < _ROUNDING[error] * items["weight"].sum():
            return *_NO_MARGIN, "exact, as any complete basis is"
    (least, most), margins = range_of(metric), {}
    for control in controls:
        theirs = groups.get((control, metric), own[:0])["total"]
        paired = own.assign(total=better * (own["total"] - theirs.reindex(own.index))).dropna(subset="total")
        margins[control] = interval_of(paired.reset_index(), (least - most, most - least))[:3]
    if np.isnan(list(margins.values())).any():
        return *_NO_MARGIN, "too few items to judge"
    lost = [control for control in controls if margins[control][2] < 0]
    unbeaten = [control for control in controls if not margins[control][1] > 0]
    control = min(lost or unbeaten or controls, key=lambda each: margins[each][0])
    if lost:
        return control, *margins[control], f"worse than {control}"
    return control, *margins[control], f"not shown to beat {control}" if unbeaten else BEATS
