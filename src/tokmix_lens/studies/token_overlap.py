"""Whether mixtures for different tasks share their tokens."""

import itertools
from collections.abc import Mapping

import pandas as pd
from sklearn.utils.validation import check_is_fitted

from tokmix_lens.core.table_kinds import of_kind
from tokmix_lens.core.unembedding import as_head
from tokmix_lens.mixture.probe import TokenMixtureProbe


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
        tokens = a.tokens_.drop_duplicates("token_id")
        shared = tokens["token"][tokens["token_id"].isin(b.token_ids_)].tolist()
        total = a.n_tokens_ + b.n_tokens_
        expected = a.n_tokens_ * b.n_tokens_ / heads[0].shape[0]
        jaccard, chance = (n / (total - n) for n in (len(shared), expected))
        records.append((first, second, len(shared), jaccard, chance, shared))
    columns = ["first", "second", "shared", "jaccard", "chance", "tokens"]
    return of_kind("overlap", pd.DataFrame(records, columns=columns))
