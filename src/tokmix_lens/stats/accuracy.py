"""What is reported of any classifier on test rows."""

from typing import Any

import numpy as np

from tokmix_lens.stats.intervals import balanced_interval, share_interval


def accuracies(hits: np.ndarray, class_ids: np.ndarray, clusters: np.ndarray) -> dict[str, Any]:
    """Plain and balanced accuracy with their 95% intervals, and whether the latter's is above chance."""
    plain, balanced = share_interval(hits, clusters), balanced_interval(hits, class_ids, clusters)
    columns = ("accuracy", "low", "high", "balanced", "balanced_low", "balanced_high")
    return dict(zip(columns, (*plain, *balanced), strict=True)) | {
        "beats_chance": bool(balanced[1] > 1 / len(np.unique(class_ids))),
        "n_test": len(hits),
    }
