"""Intervals and p-values."""

from typing import Any

import numpy as np
from scipy import stats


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


def grouped_ratio(totals: Any, weights: Any, units: np.ndarray) -> tuple[float, float, float]:
    """`ratio_interval` over rows, of which only those in different `units` are independent.

    Rows that all agree give no measure of their spread, and so no interval.
    """
    index = np.unique(units, return_inverse=True)[1]
    sums = (np.bincount(index, np.broadcast_to(np.asarray(v, float), index.shape)) for v in (totals, weights))
    value, low, high, _ = ratio_interval(*sums)
    return (value, low, high) if high - low > 1e-12 else (value, np.nan, np.nan)


def share_interval(hits: Any, units: np.ndarray | None = None) -> tuple[float, float, float]:
    """A share and Wilson's 95% interval. Rows of one unit count for as much as their disagreement shows."""
    hits = np.asarray(hits, float)
    share, n, z = float(hits.mean()), float(len(hits)), stats.norm.ppf(0.975)
    if units is not None and (sizes := np.unique(units, return_counts=True)[1]).max() > 1:
        half = grouped_ratio(hits, 1, units)[2] - share
        fewest = n**2 / np.square(sizes).sum()  # What the rows are worth if a unit's always agree.
        n = min(n, share * (1 - share) * (z / half) ** 2) if half > 1e-12 else fewest
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    margin = z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return share, float(np.clip(centre - margin, 0, share)), float(np.clip(centre + margin, share, 1))


def p_value(value: Any, null: np.ndarray) -> Any:
    """The chance of so much or more, from draws along `null`'s first axis. The least is 1 / (draws + 1)."""
    p = (1 + (null >= np.asarray(value) - 1e-12).sum(axis=0)) / (1 + np.isfinite(null).sum(axis=0))
    return np.where(np.isfinite(value), p, np.nan)[()]
