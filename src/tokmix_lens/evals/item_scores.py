"""From scores of single concepts, texts or tasks to a figure with an interval."""

import re
from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.stats.intervals import ANY, POSITIVE, SHARE, SIGNED, Range, ratio_interval

SUMMARY = ["value", "low", "high", "n"]
_RANGES = {
    r"auc_.+|pair_auc|(probe_)?accuracy.*|entropy_bits.*": SHARE,
    r"rank_fraction|top1_match|top10_overlap|outsized_rows": SHARE,
    r"mpc.*": SIGNED,
    r"js": (0.0, float(np.log(2))),
    r"mse|error_norm|fvu|l0|kl|ce_(clean|zeroed|spliced)": POSITIVE,
}


def range_of(metric: str) -> Range:
    """The least and the most that a metric can be."""
    return next((ends for pattern, ends in _RANGES.items() if re.fullmatch(pattern, metric)), ANY)


def scores(metric: str | list[str], items: Any, totals: Any, weights: Any = 1.0) -> pd.DataFrame:
    """A row for each independent item. The metric is the sum of `total` over the sum of `weight`."""
    totals, weights = np.asarray(totals, float), np.asarray(weights, float)
    table = pd.DataFrame({"metric": metric, "item": items, "total": totals, "weight": weights})
    table.insert(2, "value", table["total"] / table["weight"])
    return table


def summarised(table: pd.DataFrame, detail: bool = False) -> pd.DataFrame:
    """A row for each metric and dictionary; with `detail`, the items as they are."""
    if detail:
        return table.reset_index(drop=True)
    keys = [name for name in ("dictionary", "metric") if name in table]
    rows = [(*key, *interval_of(group, range_of(key[-1]))) for key, group in table.groupby(keys, sort=False)]
    return pd.DataFrame(rows, columns=[*keys, *SUMMARY])


def interval_of(items: pd.DataFrame, within: Range) -> tuple[float, float, float, int]:
    """One metric's figure. Items that come in a numbered `part` each are fixed, and their parts vary."""
    in_parts = "part" in items and items["part"].any()
    strata = items["item"].to_numpy() if in_parts else None
    return ratio_interval(items["total"].to_numpy(), items["weight"].to_numpy(), within, strata)


def by_item(table: pd.DataFrame) -> pd.DataFrame:
    """Add up each item's parts, so that it has one row."""
    keys = [name for name in ("dictionary", "metric", "item") if name in table]
    whole = table.groupby(keys, sort=False, as_index=False)[["total", "weight"]].sum()
    ends = np.array([range_of(metric) for metric in whole["metric"]]).T
    whole.insert(len(keys), "value", (whole["total"] / whole["weight"]).clip(*ends))
    return whole
