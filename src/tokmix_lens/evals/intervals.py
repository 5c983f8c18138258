"""From scores of single concepts, texts or tasks to a figure with an interval."""

from typing import Any

import numpy as np
import pandas as pd

from tokmix_lens.core.statistics import ratio_interval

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
