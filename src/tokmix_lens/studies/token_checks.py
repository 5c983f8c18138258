"""Whether a mixture's tokens matter, belong to their task, and come back on other data."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from tokmix_lens.activations.rows import read_rows
from tokmix_lens.core.checks import check_count
from tokmix_lens.core.messages import listing
from tokmix_lens.core.progress import progress_bar
from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.unembedding import as_head
from tokmix_lens.data.labels import as_column, number_labels
from tokmix_lens.mixture.probe import Rows, TokenMixtureProbe
from tokmix_lens.models.tokenising import Texts, as_list
from tokmix_lens.stats.intervals import lead_interval, p_value, share_interval
from tokmix_lens.stats.splits import clusters_of, draw_clusters, with_groups

_MOST_TOKENS = 10_000


def knock_out(
    probe: TokenMixtureProbe,
    acts: Rows,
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
    units = row_clusters(probe, rows, groups, texts, truth)
    if not (held := ~np.isin(units, units[probe.was_fitted_on(rows)])).any():
        raise ValueError(
            "The probe was fitted on these rows, or on their groups or near repeats, so their accuracy "
            "would mislead. Pass held-out ones."
        )
    rows, truth, units = rows[torch.from_numpy(held)], truth[held], units[held]

    atoms = as_head(probe.head).atoms_at(probe.token_ids_, probe.origin_)
    scores = ((rows - torch.from_numpy(probe.mean_) * keep_mean) @ atoms.T).numpy()
    logits = probe.decision_function(rows)
    logits = np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits

    def hits_without(gone: np.ndarray) -> np.ndarray:
        return ((logits - scores[:, gone] @ probe.weights_[gone]).argmax(axis=1) == truth).astype(float)

    random, whole = np.random.default_rng(seed), hits_without(np.arange(0))
    own, place, records = probe.tokens_.drop_duplicates("token_id"), pd.Index(probe.token_ids_), []
    for size in (size for size in sizes if size < probe.n_tokens_):
        null = np.stack(
            [whole - hits_without(random.choice(probe.n_tokens_, size, replace=False)) for _ in range(draws)]
        )
        for label in probe.classes_:
            if len(top := own[[each == label for each in own["label"]]][:size]) == size:
                lost = whole - hits_without(place.get_indexer(top["token_id"]))
                drop, random_drop = lost.mean(), null.mean()
                figures = (
                    whole.mean() - drop,
                    drop,
                    random_drop,
                    drop / random_drop if random_drop > 0 else np.nan,
                )
                excess = lead_interval(whole - null.mean(axis=0), whole - lost, units)
                records.append(
                    (label, size, top["token"].tolist(), *figures, *excess, p_value(drop, null.mean(axis=1)))
                )
    if not records:
        raise ValueError(
            f"No class has {sizes[0]} of the probe's {probe.n_tokens_} tokens, with some left over. Lower "
            "counts."
        )
    columns = [
        "label",
        "removed",
        "tokens",
        "accuracy",
        "drop",
        "random_drop",
        "ratio",
        "excess",
        "low",
        "high",
        "p",
    ]
    return of_kind("knock_out", pd.DataFrame(records, columns=columns).assign(n_test=len(rows)))


def token_overlap(probes: Mapping[str, TokenMixtureProbe]) -> pd.DataFrame:
    """For each pair of probes on one model: the `shared` tokens and their `jaccard` index.

    `chance` is the index for lists of those sizes drawn at random. It is near zero, so little overlap shows
    nothing unless `stability` is high; and a solver favours some tokens for any task.
    """
    if not isinstance(probes, Mapping) or len(probes) < 2:
        raise ValueError("Overlap needs two or more probes by name, such as {'sentiment': a, 'language': b}.")
    records = []
    for (first, a), (second, b) in itertools.combinations(probes.items(), 2):
        for probe in (a, b):
            check_is_fitted(probe)
        heads = as_head(a.head), as_head(b.head)
        if heads[0].shape[0] != heads[1].shape[0] or heads[0].vocabulary != heads[1].vocabulary:
            raise ValueError(
                f"{first!r} and {second!r} have different vocabularies. Compare probes of one model."
            )
        if a.solver == b.solver == "paper" and a.seed == b.seed:
            raise ValueError(
                f"{first!r} and {second!r} follow the paper's recipe from the same start, which alone makes "
                "them share tokens. Give each a seed of its own."
            )
        shared = (
            a.tokens_[a.tokens_["token_id"].isin(b.token_ids_)].drop_duplicates("token_id")["token"].tolist()
        )
        total = a.n_tokens_ + b.n_tokens_
        expected = a.n_tokens_ * b.n_tokens_ / heads[0].shape[0]
        jaccard, chance = (n / (total - n) for n in (len(shared), expected))
        records.append((first, second, len(shared), jaccard, chance, shared))
    columns = ["first", "second", "shared", "jaccard", "chance", "tokens"]
    return of_kind("overlap", pd.DataFrame(records, columns=columns))


def stability(
    probe: TokenMixtureProbe,
    acts: Rows,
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
    classes, codes = number_labels(labels, len(acts))
    units, random = row_clusters(probe, acts, groups, texts, codes), np.random.default_rng(seed)
    if (fewest := pd.Series(units).groupby(codes).nunique().min()) < 4:
        raise ValueError(
            f"Each class needs at least 4 rows or groups to be halved, but one has {fewest}. Add texts."
        )
    times: Counter[Any] = Counter()
    both: Counter[Any] = Counter()
    for _ in progress_bar(range(check_count("draws", draws)), "stability", progress):
        half = draw_clusters(units, codes, 0.5, random)
        one, other = (
            _favoured(refitted(probe, acts[rows], classes[codes[rows]], random)) for rows in (half, ~half)
        )
        times.update([*one, *other])
        both.update(set(one) & set(other))
    own = _favoured(probe)
    records = []
    for key in dict.fromkeys([*own, *dict(times.most_common())]):
        pairs = np.repeat(
            [1, 0.5, 0], [both[key], times[key] - 2 * both[key], draws - times[key] + both[key]]
        )
        records.append((*key, key in own, *share_interval(pairs), both[key] / draws))
    columns = ["token_id", "token", "label", "in_probe", "frequency", "low", "high", "both"]
    return of_kind("stability", pd.DataFrame(records, columns=columns))


def _favoured(probe: TokenMixtureProbe) -> list[tuple[Any, ...]]:
    best = probe.tokens_.drop_duplicates("token_id")
    return list(zip(best["token_id"], best["token"], best["label"], strict=True))


def row_clusters(
    probe: TokenMixtureProbe, acts: Rows, groups: Any, texts: Texts, codes: np.ndarray
) -> np.ndarray:
    """Number the rows so that a group, repeats of a row, and texts that are nearly equal share one."""
    units = with_groups(probe.units_of_rows(acts), groups)
    if texts is None:
        return units
    if len(items := as_list(texts)) != len(units):
        raise ValueError(f"There are {len(units)} rows but {len(items)} texts. Give each row's own text.")
    return clusters_of(items, units, codes=codes)


def refitted(
    probe: TokenMixtureProbe, acts: Rows, labels: Any, random: np.random.Generator
) -> TokenMixtureProbe:
    """From a new start. On few rows, the paper's recipe keeps many tokens that its start favoured."""
    return clone(probe).set_params(seed=int(random.integers(2**31))).fit(acts, labels)
