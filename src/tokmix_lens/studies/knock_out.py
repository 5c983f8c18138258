"""Whether a mixture's top tokens matter more than its others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted

from tokmix_lens.activations.rows import RowsLike, read_rows
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.messages import listing
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.unembedding import as_head
from tokmix_lens.data.labels import as_column
from tokmix_lens.mixture.probe import TokenMixtureProbe
from tokmix_lens.models.tokenising import Texts
from tokmix_lens.stats.intervals import lead_interval, p_value
from tokmix_lens.studies.study_inputs import row_clusters

_MOST_TOKENS = 10_000


def knock_out(
    probe: TokenMixtureProbe,
    acts: RowsLike,
    labels: Any,
    counts: int | Sequence[int] = (1, 2, 5, 10, 20),
    *,
    groups: Any = None,
    texts: Texts = None,
    keep_mean: bool = True,
    draws: int = 199,
    seed: int = 0,
) -> pd.DataFrame:
    """The accuracy lost without a class's top tokens, and without as many of the chosen ones at random.

    Args:
        probe: A fitted probe. It is not refitted.
        acts: Any rows. Those that it was fitted on are left out, with their groups and near repeats, and
            `n_test` counts the rest.
        labels: Their labels.
        counts: How many tokens to remove. A count above a class's own tokens, or of all tokens, is passed
            over.
        groups: For each row; the intervals then count groups.
        texts: The rows' texts, which show near repeats. A probe from `find_mixture` knows those of its own.
        keep_mean: Hold a removed token's score at its training mean. If False its weight is just set to zero,
            as in the paper, which also shifts every logit by that mean.
        draws: Random sets for each count.
        seed: Fixes them.

    Returns:
        For each `label` and number `removed`: the `tokens`, the `accuracy` left, the `drop` and
        `random_drop`, their `ratio`, their difference `excess` from `low` to `high`, and `p`, the share of
        random sets that cost as much.
    """
    check_is_fitted(probe)
    sizes = sorted({check_count("Each count", count) for count in np.atleast_1d(counts).tolist()})
    check_count("draws", draws)
    if probe.n_tokens_ > _MOST_TOKENS:
        raise ValueError(
            f"Knock-out takes up to {_MOST_TOKENS:,} tokens, but the probe has {probe.n_tokens_:,}. Lower k."
        )
    rows = read_rows(acts, probe.origin_, probe.n_features_in_, "These activations").double().cpu()
    truth = pd.Index(probe.classes_, tupleize_cols=False).get_indexer(as_column(labels, len(rows), "labels"))
    if (truth < 0).any():
        raise ValueError(
            f"{(truth < 0).sum()} labels are not among the probe's classes, "
            f"{listing(probe.classes_.tolist())}."
        )
    clusters = row_clusters(probe, rows, groups, texts, truth)
    if not (held := ~np.isin(clusters, clusters[probe.was_fitted_on(rows)])).any():
        raise ValueError(
            "The probe was fitted on these rows, or on their groups or near repeats, so their accuracy "
            "would mislead. Pass held-out ones."
        )
    rows, truth, clusters = rows[torch.from_numpy(held)], truth[held], clusters[held]

    atoms = as_head(probe.head).atoms_at(probe.token_ids_, probe.origin_)
    scores = ((rows - torch.from_numpy(probe.mean_) * keep_mean) @ atoms.T).numpy()
    logits = probe.decision_function(rows)
    logits = np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits

    def hits_without(gone: np.ndarray) -> np.ndarray:
        return ((logits - scores[:, gone] @ probe.weights_[gone]).argmax(axis=1) == truth).astype(float)

    random, whole = np.random.default_rng(seed), hits_without(np.arange(0))
    own, place, records = probe.tokens_.drop_duplicates("token_id"), pd.Index(probe.token_ids_), []
    for size in (size for size in sizes if size < probe.n_tokens_):
        drawn = (random.choice(probe.n_tokens_, size, replace=False) for _ in range(draws))
        null = np.stack([whole - hits_without(gone) for gone in drawn])
        for label in probe.classes_:
            if len(top := own[[each == label for each in own["label"]]][:size]) < size:
                continue
            lost = whole - hits_without(place.get_indexer(top["token_id"]))
            drop, random_drop = lost.mean(), null.mean()
            ratio = drop / random_drop if random_drop > 0 else np.nan
            excess, low, high = lead_interval(whole - null.mean(axis=0), whole - lost, clusters)
            records.append(
                {"label": label, "removed": size, "tokens": top["token"].tolist()}
                | {"accuracy": whole.mean() - drop, "drop": drop, "random_drop": random_drop, "ratio": ratio}
                | {"excess": excess, "low": low, "high": high, "p": p_value(drop, null.mean(axis=1))}
            )
    if not records:
        raise ValueError(
            f"No class has {sizes[0]} of the probe's {probe.n_tokens_} tokens, with some left over. Lower "
            "counts."
        )
    return of_kind("knock_out", pd.DataFrame(records).assign(n_test=len(rows)))
