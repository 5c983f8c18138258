"""Intervals and p-values."""

from typing import Any

import numpy as np
from scipy import stats
from scipy.special import expit, logit

Range = tuple[float, float]
Interval = tuple[float, float, float]
"""A value and the ends of its 95% interval."""
ANY: Range = (-np.inf, np.inf)
POSITIVE: Range = (0.0, np.inf)
SHARE: Range = (0.0, 1.0)
SIGNED: Range = (-1.0, 1.0)
_FEWEST_TO_AGREE = 10
_Z = float(stats.norm.ppf(0.975))


def ratio_interval(
    totals: np.ndarray, weights: np.ndarray, within: Range = ANY, strata: Any = None
) -> tuple[float, float, float, int]:
    """A ratio of sums, the ends of its 95% interval, and the number of items.

    With equal weights it is the usual t interval of a mean; otherwise that by the delta method.

    Args:
        totals: Each independent item's share of the numerator.
        weights: Its share of the denominator.
        within: The measure's range, which the interval keeps to.
        strata: If items were drawn apart for each of some fixed sets, such as tasks, each one's set.
    """
    n, weight = len(totals), float(weights.sum())
    value = float(np.clip(totals.sum() / weight, *within)) if weight else np.nan
    stratum = np.zeros(n, int) if strata is None else np.unique(strata, return_inverse=True)[1]
    sizes = np.bincount(stratum)
    if n < 2 or sizes.min() < 2 or not weight:
        return value, np.nan, np.nan, n
    own = np.bincount(stratum, totals) / np.bincount(stratum, weights)
    variances = sizes / (sizes - 1) * np.bincount(stratum, np.square(totals - own[stratum] * weights))
    variance = variances.sum()
    freedom = 1 / (np.square(variances / variance) / (sizes - 1)).sum() if variance else 1  # Welch's.
    margin = float(stats.t.ppf(0.975, freedom) * np.sqrt(variance) / abs(weight))
    return value, *_ends_within(value, margin, within, n), n


def _ends_within(value: float, margin: float, within: Range, n: int) -> Range:
    """`value` plus and minus `margin`, cut off at an end of the range and stretched away from it.

    Scores crowd against a bound and trail away from it, so a sample that lacks the tail also looks too sure.
    """
    (least, most), low, high = within, value - margin, value + margin
    if np.isfinite(most):
        share = (value - least) / (most - least)
        if margin < 1e-12 and n < _FEWEST_TO_AGREE:  # A few coarse scores can be equal by luck.
            ends = np.array(_wilson(share, n))
        elif 1e-9 < share < 1 - 1e-9:
            reach = margin / (most - least) / (share * (1 - share))
            ends = expit(logit(share) + np.array([-reach, reach]))
        else:  # Every item is at the bound, which is likely enough if only a few in n are not.
            ends = np.array(_wilson(round(share), n))
        low, high = min(low, least + ends[0] * (most - least)), max(high, least + ends[1] * (most - least))
    elif np.isfinite(least) and value > least:  # A cube root makes a sum of positive terms nearly normal.
        high = least + (value - least) * (1 + margin / (3 * (value - least))) ** 3
    return float(max(low, least)), float(min(high, most))


def grouped_ratio(totals: Any, weights: Any, clusters: np.ndarray, within: Range = ANY) -> Interval:
    """`ratio_interval` over rows, of which only those in different `clusters` are independent.

    Rows that all agree give no measure of their spread, and so no interval.
    """
    totals, weights = _by_cluster(totals, clusters), _by_cluster(weights, clusters)
    value, low, high, _ = ratio_interval(totals, weights, within)
    return (value, low, high) if high - low > 1e-12 else (value, np.nan, np.nan)


def share_interval(hits: Any, clusters: np.ndarray | None = None) -> Interval:
    """A share and Wilson's 95% interval. A cluster's rows count for less, the more they agree."""
    hits = np.asarray(hits, float)
    return float(hits.mean()), *_wilson(float(hits.mean()), _effective_size(hits, clusters))


def balanced_interval(hits: Any, class_ids: np.ndarray, clusters: np.ndarray) -> Interval:
    """Balanced accuracy, the mean of the classes' accuracies, with Price and Bonett's 95% interval.

    Any guess that ignores the text gets one over the number of classes, however uneven they are.
    """
    hits = np.asarray(hits, float)
    classes, class_ids, sizes = np.unique(class_ids, return_inverse=True, return_counts=True)
    each = np.bincount(class_ids, hits) / sizes
    masks = (class_ids == c for c in range(len(classes)))
    effective = np.array([_effective_size(hits[mask], clusters[mask]) for mask in masks])
    # A cluster with rows of several classes can be right or wrong in all of them at once.
    errors = (hits - each[class_ids]) / sizes[class_ids]
    apart = np.square(_by_cluster(errors, clusters * len(classes) + class_ids)).sum()
    if apart > 0:
        effective /= max(1.0, np.square(_by_cluster(errors, clusters)).sum() / apart)
    added = 2 / len(classes)  # Made-up hits and as many misses, without which a small class looks certain.
    shares = (each * effective + added) / (effective + 2 * added)
    margin = _Z * np.sqrt((shares * (1 - shares) / (effective + 2 * added)).sum()) / len(classes)
    value, centre = float(each.mean()), shares.mean()
    return value, float(np.clip(centre - margin, 0, value)), float(np.clip(centre + margin, value, 1))


def lead_interval(a: np.ndarray, b: np.ndarray, clusters: np.ndarray) -> Interval:
    """How much more accurate the hits `a` are than the hits `b`, on the same rows."""
    ours, theirs, rows = _with_disagreements(a, b, clusters)
    return _containing(float(np.mean(a - b)), *ratio_interval(ours - theirs, rows, SIGNED)[1:3])


def retained_interval(a: np.ndarray, b: np.ndarray, clusters: np.ndarray) -> Interval:
    """The accuracy of the hits `a` as a multiple of that of the hits `b`, on the same rows."""
    if a is b:
        return 1.0, np.nan, np.nan
    ours, theirs, _ = _with_disagreements(a, b, clusters)
    value = float(a.sum() / b.sum()) if b.sum() else np.nan
    return _containing(value, *ratio_interval(ours, theirs, POSITIVE)[1:3])


def _with_disagreements(a: np.ndarray, b: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each cluster's hits and rows, plus a made-up one that only `a` gets right and one that only `b` does.

    Without them, two classifiers that happen to agree on the test rows would look certain to be equal.
    """
    size = len(clusters) / len(np.unique(clusters))
    ours = np.append(_by_cluster(a, clusters), [size, 0])
    theirs = np.append(_by_cluster(b, clusters), [0, size])
    return ours, theirs, np.append(_by_cluster(1, clusters), [size, size])


def _containing(value: float, low: float, high: float) -> Interval:
    return value, float(np.minimum(low, value)), float(np.maximum(high, value))


def _by_cluster(values: Any, clusters: np.ndarray) -> np.ndarray:
    index = np.unique(clusters, return_inverse=True)[1]
    return np.bincount(index, np.broadcast_to(np.asarray(values, float), index.shape))


def _effective_size(hits: np.ndarray, clusters: np.ndarray | None) -> float:
    """The number of independent rows that would measure the share of hits as precisely."""
    share, n = hits.mean(), float(len(hits))
    if clusters is None or (sizes := np.unique(clusters, return_counts=True)[1]).max() == 1:
        return n
    half = grouped_ratio(hits, 1, clusters)[2] - share
    fewest = n**2 / np.square(sizes).sum()  # If a cluster's rows always agree.
    return min(n, share * (1 - share) * (_Z / half) ** 2) if half > 1e-12 else fewest


def _wilson(share: float, n: float) -> Range:
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    margin = _Z * np.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return float(np.clip(centre - margin, 0, share)), float(np.clip(centre + margin, share, 1))


def p_value(value: Any, null: np.ndarray) -> Any:
    """The chance of so much or more, from draws along `null`'s first axis. The least is 1 / (draws + 1)."""
    p = (1 + (null >= np.asarray(value) - 1e-12).sum(axis=0)) / (1 + np.isfinite(null).sum(axis=0))
    return np.where(np.isfinite(value), p, np.nan)[()]
