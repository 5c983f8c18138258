"""Whether a mixture's tokens come back when it is fitted on other rows."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from tokmix_lens.activations.rows import RowsLike
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.data.labels import number_labels
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.tokenising import Texts
from tokmix_lens.stats.intervals import share_interval
from tokmix_lens.stats.splits import draw_clusters
from tokmix_lens.studies.study_inputs import row_clusters


def stability(
    probe: TokenMixtureProbe,
    acts: RowsLike,
    labels: Any,
    *,
    groups: Any = None,
    texts: Texts = None,
    draws: int = 10,
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """How often each token comes back when the probe is refitted on half of the rows.

    Each of `draws` splits gives two disjoint halves, with groups and repeats whole. `texts` is as in
    `knock_out`.

    Returns:
        A row for each token that any fit chose, and the `label` that it favours: whether it is `in_probe`,
        its `frequency` over the halves from `low` to `high`, and `both`, the share of splits in which both
        halves chose it. The sum of `both` is the number of tokens that fits on separate data share.
    """
    check_is_fitted(probe)
    classes, class_ids = number_labels(labels, len(acts))
    clusters, random = row_clusters(probe, acts, groups, texts, class_ids), np.random.default_rng(seed)
    if (fewest := pd.Series(clusters).groupby(class_ids).nunique().min()) < 4:
        raise ValueError(
            f"Each class needs at least 4 rows or groups to be halved, but one has {fewest}. Add texts."
        )
    times: Counter[Any] = Counter()
    both: Counter[Any] = Counter()
    for _ in progress_bar(range(check_count("draws", draws)), "stability", progress):
        half = draw_clusters(clusters, class_ids, 0.5, random)
        refits = [refitted(probe, acts[rows], classes[class_ids[rows]], random) for rows in (half, ~half)]
        one, other = map(_favoured, refits)
        times.update([*one, *other])
        both.update(set(one) & set(other))
    own = _favoured(probe)
    records = []
    for key in dict.fromkeys([*own, *dict(times.most_common())]):
        once = times[key] - 2 * both[key]
        share_of_halves = np.repeat([1, 0.5, 0], [both[key], once, draws - both[key] - once])
        records.append((*key, key in own, *share_interval(share_of_halves), both[key] / draws))
    columns = ["token_id", "token", "label", "in_probe", "frequency", "low", "high", "both"]
    return of_kind("stability", pd.DataFrame(records, columns=columns))


def _favoured(probe: TokenMixtureProbe) -> list[tuple[Any, ...]]:
    best = probe.tokens_.drop_duplicates("token_id")
    return list(zip(best["token_id"], best["token"], best["label"], strict=True))


def refitted(
    probe: TokenMixtureProbe, acts: RowsLike, labels: Any, random: np.random.Generator
) -> TokenMixtureProbe:
    """From a new start. On few rows, the paper's recipe keeps many tokens that its start favoured."""
    return clone(probe).set_params(seed=int(random.integers(2**31))).fit(acts, labels)
