"""From scores of single concepts, texts or tasks to a figure with an interval."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

SUMMARY = ["value", "low", "high", "n"]


def scores(metric: str, items: Any, totals: Any, weights: Any = 1.0) -> pd.DataFrame:
    """A row for each independent item. The metric is the sum of `total` over the sum of `weight`."""
    table = pd.DataFrame(
        {
            "metric": metric,
            "item": items,
            "total": np.asarray(totals, float),
            "weight": np.asarray(weights, float),
        }
    )
    table.insert(2, "value", table["total"] / table["weight"])
    return table


def ratio_interval(totals: np.ndarray, weights: np.ndarray) -> tuple[float, float, float, int]:
    """A ratio of sums, the ends of its 95% interval, and the number of items.

    With equal weights it is the usual t interval of a mean; otherwise that by the delta method.
    """
    n, weight = len(totals), float(weights.sum())
    value = float(totals.sum()) / weight if weight else np.nan
    if n < 2 or not weight:
        return value, np.nan, np.nan, n
    margin = (
        stats.t.ppf(0.975, n - 1)
        * np.sqrt(n / (n - 1) * np.square(totals - value * weights).sum())
        / abs(weight)
    )
    return value, value - margin, value + margin, n


def summarised(table: pd.DataFrame, detail: bool = False) -> pd.DataFrame:
    """A row for each metric and dictionary; with `detail`, the items as they are."""
    if detail:
        return table.reset_index(drop=True)
    keys = [name for name in ("dictionary", "metric") if name in table]
    rows = [
        (*key, *ratio_interval(group["total"].to_numpy(), group["weight"].to_numpy()))
        for key, group in table.groupby(keys, sort=False)
    ]
    return pd.DataFrame(rows, columns=[*keys, *SUMMARY])
